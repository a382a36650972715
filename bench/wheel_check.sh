#!/usr/bin/env bash
# Makes a source archive and a portable wheel from the last commit. Then installs the wheel, the archive and the
# repository's URL in turn in a new environment, and runs bench/install_check.py on each.
#   bench/wheel_check.sh FOLDER [wheel] [sdist] [git]
# FOLDER gets dist/ and venv/. PYTHON chooses an interpreter that has torch, which is linked to save its download.
# Only the wheel gets CUDA kernels, as SRDW_FAST_CUDA and CUDAARCHS say.
set -euo pipefail
out=$(realpath -m "${1:?give the folder for the results}")
shift
[ $# -gt 0 ] || set -- wheel sdist git
[ ! -e "$out" ] || { echo "$out exists: choose another folder"; exit 2; }
python=$(realpath --no-symlinks "$(command -v "${PYTHON:-python}")")
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
commit=$(git -C "$repository" rev-parse HEAD)
mkdir -p "$out/source"
cd "$out"
git -C "$repository" archive "$commit" | tar -x -C source
echo "== commit $commit"

"$python" -m venv --without-pip tools
"$python" -m pip --python tools install --quiet --no-compile auditwheel build patchelf
export PATH=$out/tools/bin:$PATH

# Everything but torch comes from the package's own list of dependencies, so that a gap in the list shows.
"$python" -m venv venv
site='import sysconfig; print(sysconfig.get_path("platlib"))'
shopt -s nullglob
ln -s -t "$(venv/bin/python -c "$site")" "$("$python" -c "$site")"/{*torch*,cuda*,nvidia*,triton*}
pip=(venv/bin/python -m pip --quiet)

python -m build --sdist --outdir dist source >build.log
for kind in "$@"; do
  echo "== $kind"
  case $kind in
    wheel)
      "${pip[@]}" wheel --no-deps --no-cache-dir --wheel-dir plain dist/*.tar.gz
      auditwheel repair --exclude libgomp.so.1 --wheel-dir dist plain/*.whl 2>>build.log
      package=(dist/*.whl) ;;
    sdist) package=(dist/*.tar.gz) ;;
    git) package=("git+file://$repository@$commit") ;;
    *) echo "unknown kind $kind: choose from wheel, sdist and git" && exit 2 ;;
  esac
  "${pip[@]}" uninstall --yes srdw-fast 2>/dev/null
  SRDW_FAST_CUDA=OFF "${pip[@]}" install --no-compile "${package[@]}"
  venv/bin/python -I source/bench/install_check.py
done
ls -l dist
