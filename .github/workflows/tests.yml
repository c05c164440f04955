name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tests:
    name: ${{ matrix.system }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include: # "all" adds lint, types and the site, which need checking only once
          - { system: Linux x86-64, runner: ubuntu-24.04, environments: "all,oldest" }
          - { system: Linux Arm, runner: ubuntu-24.04-arm, environments: "tests,oldest" }
          - { system: macOS, runner: macos-15, environments: "tests,oldest" }
          - { system: Windows, runner: windows-2025, environments: "tests,oldest" }
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11" # some stored pickles hold its bytecode
      - name: Offer pip torch's CPU build, since two copies of the CUDA one would fill the disk
        if: runner.os == 'Linux'
        run: echo "PIP_FIND_LINKS=https://download.pytorch.org/whl/cpu/torch/" >> "$GITHUB_ENV"
      - run: python -m pip install tox
      - run: python -m tox run -e "${{ matrix.environments }}"
