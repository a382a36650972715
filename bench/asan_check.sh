#!/usr/bin/env bash
# Builds the CPU kernels and the CUDA emulator with AddressSanitizer and UBSan, and runs the kernels' tests on them.
#   bench/asan_check.sh [PYTEST OPTIONS]
# It needs GCC and the dev dependencies, and leaves the installed package alone. PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(command -v "${PYTHON:-python}")
python=$(realpath --no-symlinks "$python")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

sanitizers="-fsanitize=address,undefined -fno-sanitize-recover=all"
SRDW_FAST_CUDA=OFF SRDW_FAST_CUDA_EMULATOR=ON CXXFLAGS="$sanitizers" LDFLAGS="$sanitizers" \
  "$python" -m pip install --quiet --no-index --no-build-isolation --no-deps --target "$work" . \
  -Ccmake.build-type=RelWithDebInfo -Ccmake.define.CMAKE_CXX_FLAGS_RELWITHDEBINFO="-O1 -g1" -Cinstall.strip=false
cp -r tests pyproject.toml "$work"
cd "$work"
export PYTHONPATH=$work${PYTHONPATH:+:$PYTHONPATH}
# An editable install would be found ahead of this build.
echo 'import sys; sys.meta_path[:] = [f for f in sys.meta_path if "srdw_fast" not in type(f).__module__]' >sitecustomize.py

runtime="$("${CXX:-g++}" -print-file-name=libasan.so) $("${CXX:-g++}" -print-file-name=libstdc++.so)"
sanitized() { LD_PRELOAD=$runtime ASAN_OPTIONS=detect_leaks=0 "$python" "$@"; }

# A deliberate read past an array must be caught, or a clean run would mean nothing.
sanitized - 2>canary.log <<'EOF' || true
import numpy as np
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.survey import survey
survey([Entry.of_array("short", "float32", (5001,), 4, np.ones(5000, np.float32))])
EOF
grep -q heap-buffer-overflow canary.log || { cat canary.log; echo "the sanitizer missed a deliberate overflow"; exit 1; }

sanitized -m pytest tests/ops -q --capture=sys "$@"
