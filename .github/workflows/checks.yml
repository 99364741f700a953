name: checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  # Or pip takes a CUDA build of several GB on Linux.
  PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX_URL }}

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        session:
          - lint
          - typecheck
          - docs
          - workflows
          - tests
          - tests-cpu(2.6)
          - tests-cpu(2.10)
          - tests-cpu(2.13)
          - tests-cpu(2.14)
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tools
          create-args: --channel conda-forge python=3.11
      - run: python noxfile.py -s servers "$SESSION"
        shell: bash -el {0}
        env:
          SESSION: ${{ matrix.session }}
          TESTKIT_REQUIRE_ALL: "1"

  api:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: python3 noxfile.py -s api

  portable:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python noxfile.py -s tests-portable
