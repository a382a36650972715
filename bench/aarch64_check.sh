#!/usr/bin/env bash
# Cross-compiles the last commit for aarch64, and shows under qemu-user that its kernels write the bytes that they write
# on x86-64.
#   bench/aarch64_check.sh FOLDER
# It needs Debian, with qemu-user and g++-aarch64-linux-gnu. PYTHON chooses an interpreter of Debian's Python version in
# which the same commit is installed, and COMMIT another commit. FOLDER keeps the downloads, under 1 GB, for reruns.
set -euo pipefail
work=$(realpath -m "${1:?give a folder to work in}")
python=$(realpath --no-symlinks "$(command -v "${PYTHON:-python}")")
version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
commit=$(git -C "$repository" rev-parse "${COMMIT:-HEAD}")
rm -rf "$work"/{source,package}
mkdir -p "$work"/{source,apt/lists/partial,apt/archives/partial}
cd "$work"
git -C "$repository" archive "$commit" | tar -x -C source
echo "== commit $commit"

if [ ! -d root ]; then
  # apt keeps its state in the folder, so the system's own is left alone.
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$work/apt"
    -o Dir::State::status=/dev/null -o Dir::Cache="$work/apt")
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --no-install-recommends "python$version" libstdc++6 libgomp1
  for package in apt/archives/*.deb; do dpkg-deb --extract "$package" root; done
fi
if [ ! -d site ]; then
  # The trials use torch only to hold their inputs. This is its last release for aarch64 without gigabytes of CUDA.
  mapfile -t needed < <("$python" -c 'import tomllib
print(*(own for own in tomllib.load(open("source/pyproject.toml", "rb"))["project"]["dependencies"] if "torch" not in own), sep="\n")')
  platforms=(--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --only-binary :all:)
  "$python" -m pip install --quiet --no-compile --target site "${platforms[@]}" "${needed[@]}" typing-extensions
  "$python" -m pip install --quiet --no-compile --target site "${platforms[@]}" --no-deps 'torch==2.10.*' mpmath sympy
fi

# Python's headers are the same for both processors, so only the module's name needs mending.
SRDW_FAST_CUDA=OFF CXX=aarch64-linux-gnu-g++ "$python" -m pip install --quiet --no-deps --target package ./source \
  -Ccmake.define.CMAKE_SYSTEM_NAME=Linux -Ccmake.define.CMAKE_SYSTEM_PROCESSOR=aarch64
mv package/srdw_fast/_native.*.so package/srdw_fast/_native.so

export OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1
"$python" -I source/bench/architectures.py .
PYTHONPATH=package:site qemu-aarch64 -cpu neoverse-n1 -L root "root/usr/bin/python$version" -P -S \
  source/bench/architectures.py . --compare
