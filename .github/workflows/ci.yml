name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    env:
      CXX: g++-12 # warnings are errors in this job, and each release of g++ has its own; the others use the default
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # PyPI's PyTorch brings gigabytes of CUDA
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y g++-12
      - run: .ci/run
      - run: make example-cpp

  native:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        target: [test-native, sanitize, emulate]
    steps:
      - uses: actions/checkout@v4
      - if: matrix.target == 'emulate'
        run: sudo apt-get update && sudo apt-get install -y qemu-user g++-aarch64-linux-gnu
      - run: make ${{ matrix.target }}

  install:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.11
      - run: sudo apt-get update && sudo apt-get install -y ccache
      - run: make test-install PYTHONS="python3.11 python3.13"

  wheels:
    if: github.event_name == 'workflow_dispatch' || startsWith(github.ref, 'refs/tags/')
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
    steps:
      - uses: actions/checkout@v4
      - run: pipx run --spec "cibuildwheel==4.*" cibuildwheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
