#!/usr/bin/env bash
# Runs the GPU tests and the GPU benchmark on a host that has no network.
#
#   benchmarks/gpu_host.sh pack         where there is one: puts 26 MB of wheels in .cache/gpu-wheels
#   benchmarks/gpu_host.sh run [LOGS]   on the host, in a copy of the tree with that folder
#
# The host needs Python 3.12, a C compiler, torch 2.11 or later, Triton, pytest with pytest-xdist,
# and what transformers needs. On a host with no GPU, `run` rehearses both on the CPU.
set -euo pipefail
cd "$(dirname "$0")/.."
wheels=.cache/gpu-wheels

pack() {
  rm -rf $wheels
  python3 -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
    --platform manylinux_2_28_x86_64 --platform manylinux_2_27_x86_64 \
    --platform manylinux2014_x86_64 --constraint constraints.txt --dest $wheels \
    xgrammar apache-tvm-ffi pydantic pydantic_core annotated-types typing-inspection \
    typing_extensions orjson transformers huggingface_hub httpx2 httpcore2 truststore kernels tomlkit \
    cachetools
}

run() {
  local logs=${1:-.cache/gpu-logs} failed=0 select=(-m gpu --numprocesses 4) site
  mkdir -p "$logs"
  export PYTHONUNBUFFERED=1
  if [ -d $wheels ] && python3 -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))'; then
    site=$(mktemp -d)
    python3 -m pip install --quiet --no-index --no-deps --no-compile --target "$site" $wheels/*.whl
    export PYTHONPATH=$site
  fi
  python3 -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || select=()
  # The folders above have fixtures that need the gateway's libraries.
  python3 -m pytest -q --tb=short -p no:cacheprovider -p no:benchmark --confcutdir tests/engine_adapter/hosted \
    "${select[@]}" tests/engine_adapter/hosted/test_gpu.py 2>&1 | tee "$logs/tests.log" || failed=1
  python3 -m benchmarks.engine_gpu 2>&1 | tee "$logs/benchmark.log" || failed=1
  return $failed
}

case ${1:-} in
  pack) pack ;;
  run) run "${2:-}" ;;
  *) echo "usage: $0 pack | run [LOGS]" >&2 && exit 2 ;;
esac
