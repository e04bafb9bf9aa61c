# Two images. `gateway`, the default, has no torch. `engine` adds the hosted engine's libraries.
#
#   docker build --tag burstgate .
#   docker build --tag burstgate-engine --target engine .

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_ROOT_USER_ACTION=ignore \
    PYTHONUNBUFFERED=1 \
    HF_HOME=/models
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home burstgate && install -d -o burstgate /models
EXPOSE 8000
ENTRYPOINT ["burstgate"]

FROM base AS source
WORKDIR /source
COPY pyproject.toml README.md NOTICE ./
COPY engine_adapter engine_adapter
COPY gateway gateway
COPY parsers parsers
RUN pip wheel --no-deps --wheel-dir /wheel .

# The libraries get layers of their own, so that a change to the source does not install them again.
FROM base AS libraries
WORKDIR /requirements
COPY pyproject.toml constraints.txt ./
RUN python -c "import pathlib, tomllib; \
project = tomllib.loads(pathlib.Path('pyproject.toml').read_text())['project']; \
extras = project['optional-dependencies']; \
pathlib.Path('gateway.txt').write_text('\n'.join(project['dependencies'] + extras['otel'] + extras['redis'])); \
pathlib.Path('engine.txt').write_text('\n'.join(extras['engine']))" \
    && pip install --constraint constraints.txt --requirement gateway.txt

FROM libraries AS engine
# On CUDA, torch runs some of its own operators through Triton, which compiles a launcher in C.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# PyPI's torch brings CUDA with it. Name PyTorch's index of CPU builds to do without.
ARG TORCH_INDEX=""
# hadolint ignore=DL3013
RUN if [ -n "$TORCH_INDEX" ]; then \
        pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch; \
    fi \
    && pip install --constraint constraints.txt --requirement engine.txt
RUN --mount=from=source,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
WORKDIR /home/burstgate
CMD ["engine", "--host", "0.0.0.0"]

FROM libraries AS gateway
RUN --mount=from=source,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
WORKDIR /home/burstgate
CMD ["serve", "--host", "0.0.0.0"]
