#!/usr/bin/env bash
# On a machine with a GPU: builds for it, tests, sanitises and benchmarks, in under nine minutes and with no network.
#   bench/gpu_check.sh [--rehearse] [STEP...]
# docs/development/kernels.md describes the steps and the settings: OUT, BUDGET, PYTHON, WHEELS and BENCH.
set -euo pipefail
cd "$(dirname "$0")/.."

# The most valuable first. Each gets its share of the time that is then left, so what one saves goes to the later ones.
steps=(doctor kernels speed journeys memcheck racecheck synccheck tests huge peers)
declare -A shares=([doctor]=35 [kernels]=60 [speed]=70 [journeys]=70 [memcheck]=30 [racecheck]=30 [synccheck]=25
  [tests]=60 [huge]=25 [peers]=60)

rehearse=""
if [ "${1:-}" = --rehearse ]; then rehearse=1 && shift; fi
[ $# -eq 0 ] || steps=("$@")
total=0
for name in "${steps[@]}"; do
  [ -n "${shares[$name]:-}" ] || { echo "unknown step $name: choose from ${!shares[*]}"; exit 2; }
  total=$((total + shares[$name]))
done
if [ -n "$rehearse" ]; then budget=${BUDGET:-3600}; else budget=${BUDGET:-520}; fi
out=$(realpath -m "${OUT:-build/gpu-$(date +%Y%m%d-%H%M%S)}")
[ ! -e "$out/summary.txt" ] || { echo "$out already holds results: choose another OUT"; exit 2; }
python=$(realpath --no-symlinks "$(command -v "${PYTHON:-python}")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out"
source bench/steps.sh

export PYTHONPATH=$work:$work/tests${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1
export SRDW_FAST_COMMIT=${SRDW_FAST_COMMIT:-$(git describe --always --dirty 2>/dev/null || true)}
# An editable install would be found ahead of this build.
echo 'import sys; sys.meta_path[:] = [f for f in sys.meta_path if "srdw_fast" not in type(f).__module__]' >"$work/sitecustomize.py"
install=("$python" -m pip install --no-index --target "$work")

needed="blake3 click cryptography huggingface_hub hypothesis jinja2 matplotlib msgpack pybind11 pytest reedsolo safetensors"
needed+=" filelock gguf onnx onnxruntime psutil scikit_build_core timm torchvision tqdm transformers"
read -ra missing <<<"$("$python" -c '
import importlib.util as u, sys
old = lambda name: name == "filelock" and not hasattr(__import__(name), "SoftFileLease")  # torch brings an older one
print(*(name for name in sys.argv[1:] if not u.find_spec(name) or old(name)))' $needed)"
if [ ${#missing[@]} -gt 0 ]; then
  [ -n "${WHEELS:-}" ] || { echo "install these, or set WHEELS to a folder from \`pip download\`: ${missing[*]}"; exit 2; }
  within wheels 1 1 "${install[@]}" --find-links "$WHEELS" "${missing[@]}"
  [ "$status" -eq 0 ] || exit "$status"
fi

read -ra options <<<"${BENCH:-}"
if [ -n "$rehearse" ]; then
  record rehearsal "on the pretend GPU, without compute-sanitizer; its times say nothing of a GPU"
  settings=(SRDW_FAST_CUDA=AUTO SRDW_FAST_CUDA_EMULATOR=ON CUDAARCHS=90)
  module=("$python" -c 'import pretend_gpu, runpy, sys; pretend_gpu.install(); runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)')
  pytest=("$python" -m pytest -p pretend_gpu)
  speed=(--quick --dtype float32) peers=(--quick --peers --dtype float32 --op prune --op masked_adam)
else
  architecture=$("$python" -c '
import sys, torch
print("%d%d" % torch.cuda.get_device_capability()) if torch.cuda.is_available() else sys.exit("torch sees no GPU")')
  command -v compute-sanitizer >/dev/null || echo "compute-sanitizer is not on PATH, so its steps will fail"
  nvidia-smi >"$out/machine.log" 2>&1 || true
  settings=(SRDW_FAST_CUDA=ON CUDAARCHS="$architecture")
  module=("$python" -m) pytest=("$python" -m pytest)
  speed=(--no-peers --case resnet50 --case billion) peers=(--case resnet50 --case billion)
fi
pytest+=(-v -m gpu --tb=short --continue-on-collection-errors)
# With cores to spare, several processes share the GPU.
parallel=()
if [ "$(nproc)" -ge 8 ] && "$python" -c "import xdist" 2>/dev/null; then parallel=(env OMP_NUM_THREADS=2 PYTEST_ADDOPTS="-n 6"); fi

within build 1 1 env "${settings[@]}" CUDAFLAGS=-lineinfo "${install[@]}" --no-build-isolation --no-deps .
[ "$status" -eq 0 ] || exit "$status"
cp -r bench csrc docs tests README.md pyproject.toml "$work"
cd "$work"

for name in "${steps[@]}"; do
  case $name in
    doctor) command=("${module[@]}" srdw_fast doctor) ;;
    kernels) command=("${parallel[@]}" "${pytest[@]}" tests/ops --ignore tests/ops/test_huge.py) ;;
    huge) command=("${pytest[@]}" tests/ops/test_huge.py) ;; # one at a time, to fit in memory
    journeys) command=("${parallel[@]}" "${pytest[@]}" tests/gpu) ;;
    tests) command=("${parallel[@]}" "${pytest[@]}" --ignore tests/ops --ignore tests/gpu) ;;
    speed) command=("${module[@]}" bench --device cuda "${speed[@]}" "${options[@]}" --out "$out/speed") ;;
    peers) command=("${module[@]}" bench --device cuda "${peers[@]}" "${options[@]}" --out "$out/peers") ;;
    *check)
      # Without torch's caching allocator, each tensor is an allocation of its own, with bounds to check.
      command=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1)
      [ -n "$rehearse" ] || command+=(compute-sanitizer --tool "$name" --error-exitcode 1 --kernel-name kns=srdw)
      command+=("${pytest[@]}" tests/gpu/test_doctor.py -k passes_its_trial) ;;
  esac
  within "$name" "${shares[$name]}" "$total" "${command[@]}"
  total=$((total - shares[$name]))
done
echo "== after $SECONDS s; logs and results are in $out"
cat "$out/summary.txt"
exit "$status"
