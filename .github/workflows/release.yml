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

  release:
    needs: checks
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
