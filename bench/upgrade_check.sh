#!/usr/bin/env bash
# Shows that release 0.2.0 still works with this code: what it stores opens, and the examples of its manual run.
#   bench/upgrade_check.sh FOLDER OLD_PYTHON [PYTEST OPTIONS]
# OLD_PYTHON is an interpreter in which 0.2.0 and torchvision are installed. PYTHON chooses one with this code and the
# dev extra. FOLDER keeps what 0.2.0 stored for the next run.
set -euo pipefail
release=d1e3839
work=$(realpath -m "${1:?give a folder to work in}")
old=$(realpath --no-symlinks "$(command -v "${2:?give an interpreter with 0.2.0}")")
shift 2
python=$(realpath --no-symlinks "$(command -v "${PYTHON:-python}")")
bench=$(realpath "$(dirname "$0")")
mkdir -p "$work/manual"
git -C "$bench/.." archive "$release" docs tests pyproject.toml '*.md' | tar -x -C "$work/manual"
cd "$work"

if [ ! -d stored ]; then
  rm -rf storing && mkdir storing
  (cd storing && "$old" -P "$bench/upgrading.py" store "$work/manual/tests")
  mv storing stored
fi
rm -rf opened && cp -r stored opened
status=0
(cd opened && "$python" -P "$bench/upgrading.py" open) || status=1
cd manual
"$python" -m pytest -q tests/docs/test_examples.py tests/test_real_models.py -k "test_examples or readme" "$@" || status=1
exit "$status"
