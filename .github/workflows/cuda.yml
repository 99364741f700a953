name: cuda

on: workflow_dispatch

permissions:
  contents: read

jobs:
  tests:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python noxfile.py -s tests-cuda
