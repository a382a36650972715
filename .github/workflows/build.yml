name: Test and build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install nvcc
        run: |
          .ci/install-nvcc "$RUNNER_TEMP/cuda"
          echo "$RUNNER_TEMP/cuda/bin" >>"$GITHUB_PATH"
      - name: Lint and test
        run: .ci/run
        env:
          CUDAARCHS: "75" # the wheels compile the others
          PIP_NO_CACHE_DIR: "1" # torch and its CUDA libraries take several gigabytes

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: |
          python -m pip install build twine
          python -m build --sdist
          python -m twine check --strict dist/*
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  wheels:
    needs: test
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: [cp311, cp312, cp313, cp314]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Build and check the wheel, as pyproject.toml says
        run: |
          python -m pip install 'cibuildwheel==4.4.*'
          python -m cibuildwheel --output-dir wheelhouse
        env:
          CIBW_BUILD: ${{ matrix.python }}-manylinux_*
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.python }}-${{ matrix.runner }}
          path: wheelhouse/*.whl
          if-no-files-found: error
