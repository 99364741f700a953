name: release

on:
  push:
    tags: ["*-v*"]

permissions: {}

jobs:
  checks:
    uses: ./.github/workflows/checks.yml
    permissions:
      contents: read

  huge-files:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: python3 noxfile.py -s tests -- --huge -m huge --numprocesses=0
        env:
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX_URL }}

  release:
    needs: [checks, huge-files]
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write # To create the release.
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: python3 noxfile.py -s release -- "$GITHUB_REF_NAME"
        env:
          GH_TOKEN: ${{ github.token }}
