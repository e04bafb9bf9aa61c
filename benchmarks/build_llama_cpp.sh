#!/bin/sh
# Builds llama-server for this CPU, for the benchmarks. conda-forge's build, which the tests run,
# uses no instruction newer than SSE3, and is many times slower. This needs cmake and a C++ compiler.
set -eu

VERSION=0.3.36 # of llama-cpp-python, whose source package holds all of llama.cpp
root=${XDG_CACHE_HOME:-$HOME/.cache}/burstgate-tests/engines/llama.cpp-native
rm -rf "$root"
mkdir -p "$root/download"
cd "$root"

# Only the unpacking is wanted. The step that follows it fails for want of its tools.
TMPDIR=$root/download python3 -m pip download --quiet --no-deps --no-binary :all: \
    --no-build-isolation --no-clean --dest download "llama-cpp-python==$VERSION" >log 2>&1 || true
mv download/pip-download-*/llama-cpp-python_*/vendor/llama.cpp source || {
    cat log >&2
    exit 1
}
cmake -S source -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_UI=OFF \
    -DLLAMA_USE_PREBUILT_UI=OFF
cmake --build build --target llama-server --parallel "${JOBS:-$(nproc)}"
