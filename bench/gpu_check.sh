#!/usr/bin/env bash
# On a machine with a GPU: builds for it, runs the tests, runs compute-sanitizer and benchmarks. It needs no network.
#   bench/gpu_check.sh [tests] [sanitizer] [bench]      default: all three
# Logs and results go to OUT (default: a new folder in build/). PYTHON chooses the interpreter, and BENCH holds options
# for `python -m bench`. The installed package is left alone. A step that fails does not stop the others.
set -euo pipefail
cd "$(dirname "$0")/.."
steps=("$@")
[ $# -gt 0 ] || steps=(tests sanitizer bench)
for step in "${steps[@]}"; do
  [[ $step =~ ^(tests|sanitizer|bench)$ ]] || { echo "unknown step $step: choose tests, sanitizer or bench"; exit 2; }
done
python=$(command -v "${PYTHON:-python}")
python=$(realpath --no-symlinks "$python")
architecture=$("$python" -c '
from importlib.util import find_spec
import torch
needed = "blake3 click cryptography hypothesis matplotlib msgpack pybind11 pytest reedsolo scikit_build_core torchvision"
if missing := [name for name in needed.split() if not find_spec(name)]:
    raise SystemExit("install these, or put them on an absolute PYTHONPATH: " + " ".join(missing))
if not torch.cuda.is_available():
    raise SystemExit("torch sees no GPU")
print("%d%d" % torch.cuda.get_device_capability())')
out=$(realpath -m "${OUT:-build/gpu-$(date +%Y%m%d-%H%M%S)}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out"

failed=()
logged() {
  local name=$1 started=$SECONDS
  shift
  "$@" >>"$out/$name.log" 2>&1 || failed+=("$name")
  echo "== $name: $((SECONDS - started)) s"
  tail -n 25 "$out/$name.log"
}

logged build env SRDW_FAST_CUDA=ON CUDAARCHS="$architecture" CUDAFLAGS=-lineinfo \
  "$python" -m pip install --no-index --no-build-isolation --no-deps --target "$work" .
[ ${#failed[@]} -eq 0 ] || exit 1
cp -r bench docs tests README.md pyproject.toml "$work"
export SRDW_FAST_COMMIT=${SRDW_FAST_COMMIT:-$(git describe --always --dirty 2>/dev/null || true)}
cd "$work"

for step in "${steps[@]}"; do
  case $step in
    tests) logged tests "$python" -m pytest -q -k cuda --continue-on-collection-errors ;;
    sanitizer)
      # Without torch's caching allocator, each tensor is an allocation of its own, with bounds to check.
      for tool in memcheck racecheck synccheck; do
        logged sanitizer env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 1 \
          --kernel-name kns=srdw "$python" -m pytest -q -k cuda tests/ops \
          --ignore tests/ops/test_huge.py --ignore tests/ops/test_gpu.py
      done ;;
    bench)
      read -ra options <<<"${BENCH:-}"
      logged bench "$python" -m bench --device cuda "${options[@]}" --out "$out/bench" ;;
  esac
done
[ ${#failed[@]} -eq 0 ] || { echo "failed: ${failed[*]}; see $out"; exit 1; }
echo "all passed; see $out"
