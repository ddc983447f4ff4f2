# Checked with actionlint, and untested on GitHub.
name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Smoke tests on the CPU and, where the runner's GPU works, on MPS
        if: runner.os == 'macOS'
        run: python scripts/bootstrap.py smoke
      - run: bash .ci/run
        shell: bash
