#!/usr/bin/env bash
# Runs all that needs a GPU, on a host that has no network.
#
#   benchmarks/gpu_host.sh pack          where there is one, after `make test`: fills .cache/gpu-host
#   benchmarks/gpu_host.sh run [PART...] on the host, in a copy of the tree with that folder
#
# The parts are `tests` (the engine's), `benchmark`, and `gateway` (the OpenAI SDK, the gateway and
# the engine, on tiny trained models). With none named, all run. Each writes a log in $LOGS, or else
# in .cache/gpu-logs. The models know the gateway's prompts by heart, so pack again if those change.
#
# The host needs Python 3.12, a C compiler, torch 2.11 or later, Triton, pytest with pytest-xdist,
# accelerate, einops, pillow, psutil, rich, tiktoken, uvloop, and what transformers and aiohttp need.
# On a host with no GPU, `run` rehearses each part on the CPU.
set -euo pipefail
cd "$(dirname "$0")/.."
packed=.cache/gpu-host
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONPATH=$PWD PYTHONUNBUFFERED=1

engine_wheels=(
  annotated-types apache-tvm-ffi cachetools fla-core httpcore2 httpx2 huggingface_hub kernels
  orjson pydantic pydantic_core tomlkit transformers truststore typing-inspection typing_extensions
  xgrammar
)
gateway_wheels=(
  aiohttp anyio fastapi httptools httpx httpx-aiohttp jiter jsonschema-rs openai openai-harmony
  opentelemetry-api prometheus-client pydantic-settings python-dotenv sniffio sse-starlette starlette
  typer uvicorn yarl
)
pytest=(python3 -m pytest -q --tb=short -p no:cacheprovider -p no:benchmark)

pack() {
  rm -rf $packed
  .venv/bin/python -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
    --platform manylinux_2_28_x86_64 --platform manylinux_2_27_x86_64 \
    --platform manylinux2014_x86_64 --constraint constraints.txt --dest $packed \
    "${engine_wheels[@]}" "${gateway_wheels[@]}"
  .venv/bin/python -m tests.test_gateway_on_a_gpu "$scratch"
  # Nearly all of a model is its real vocabulary, and rows of zeros for the tokens it never uses.
  tar --create --dereference --directory "$scratch" . | xz -2 > $packed/models.tar.xz
  du -sh $packed
}

run_tests() {
  local select=(-m gpu --numprocesses 12 --dist loadgroup)
  python3 -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || select=()
  "${pytest[@]}" --confcutdir tests/engine_adapter/hosted "${select[@]}" \
    tests/engine_adapter/hosted/test_gpu*.py
}

run_benchmark() {
  python3 -m benchmarks.engine_gpu
}

run_gateway() {
  OMP_NUM_THREADS=1 "${pytest[@]}" tests/test_gateway_on_a_gpu.py
}

run() {
  local logs=${LOGS:-.cache/gpu-logs} failed=0 part
  [ $# -gt 0 ] || set -- tests benchmark gateway
  for part; do
    declare -F "run_$part" > /dev/null || usage
  done
  mkdir -p "$logs"
  if [ -d $packed ] && python3 -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))'; then
    python3 -m pip install --quiet --no-index --no-deps --no-compile --target "$scratch/site" \
      $packed/*.whl
    PYTHONPATH=$PYTHONPATH:$scratch/site
  fi
  export TINY_MODELS=$scratch/models
  mkdir "$TINY_MODELS"
  tar --extract --file $packed/models.tar.xz --directory "$TINY_MODELS"
  for part; do
    "run_$part" 2>&1 | tee "$logs/$part.log" || failed=1
  done
  return $failed
}

usage() {
  echo "usage: $0 pack | run [tests] [benchmark] [gateway]" >&2
  exit 2
}

case ${1:-} in
  pack) pack ;;
  run) run "${@:2}" ;;
  *) usage ;;
esac
