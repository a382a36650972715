#!/usr/bin/env bash
# Runs every CUDA kernel on the emulator under ThreadSanitizer, which finds races between blocks.
#   bench/race_check.sh
# It needs GCC and pybind11, and leaves the installed package alone. PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
cxx=${CXX:-g++}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A deliberate race must be caught, or a clean run would mean nothing.
sed 's/warp.publish(op.statistics + tile.owner)/op.statistics[tile.owner].count += warp.count/' csrc/cuda/survey.cu \
  >"$work/survey.cu"

plain="-std=c++17 -fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing -Icsrc"
# A block's coroutines share a real thread, so the sanitizer's own call stack would be wrong, and is left out.
sanitized="$plain -O1 -g1 -fsanitize=thread --param=tsan-instrument-func-entry-exit=0"
sanitized+=" -Itests/cuda_emulator -DSRDW_BACKEND=cuda_emulator -xc++"
{
  echo "$plain $("$python" -m pybind11 --includes) -DSRDW_CUDA_EMULATOR csrc/bindings.cpp -o $work/bindings.o"
  for source in csrc/cuda/*.cu tests/cuda_emulator/{devices,scheduler}.cpp; do
    echo "$sanitized $source -o $work/${source##*/}.o"
  done
  for source in csrc/cpu/*.cpp; do echo "$plain -DSRDW_BACKEND=baseline $source -o $work/${source##*/}.o"; done
  echo "$sanitized $work/survey.cu -o $work/racy"
} | xargs -P "$(nproc)" -L 1 "$cxx" -c
"$cxx" -shared -fsanitize=thread "$work"/*.o -o "$work/sound.so"
mv "$work/racy" "$work/survey.cu.o"
"$cxx" -shared -fsanitize=thread "$work"/*.o -o "$work/racy.so"

trials='
import sys
from importlib.util import module_from_spec, spec_from_file_location
spec = spec_from_file_location("srdw_fast._native", sys.argv[1])
native = sys.modules[spec.name] = module_from_spec(spec)
spec.loader.exec_module(native)
native.use_host_backend("cuda_emulator")
from srdw_fast.ops.trials import wrong_kernels
sys.exit(str(faults) if (faults := wrong_kernels("cpu", int(sys.argv[2]))) else 0)'
# The sanitizer cannot start where addresses are randomised widely, as in recent kernels.
fixed=(setarch --addr-no-randomize)
"${fixed[@]}" true 2>/dev/null || fixed=()
try() {
  "${fixed[@]}" env LD_PRELOAD="$("$cxx" -print-file-name=libtsan.so)" OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
    TSAN_OPTIONS="halt_on_error=1 history_size=7" "$python" -c "$trials" "$@"
}

try "$work/racy.so" 300 2>"$work/canary.log" || true
grep -q "data race.*survey.cu" "$work/canary.log" || { cat "$work/canary.log"; echo "the sanitizer missed a deliberate race"; exit 1; }
echo "A deliberate race was caught."
try "$work/sound.so" 1100
echo "No race between blocks was found."
