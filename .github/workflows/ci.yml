name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  dev:
    name: ./dev ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        command: [lint, test --quick, test --all, wheel --check]
    container:
      image: debian:12
      # The tests make namespaces, lock memory, and expect orphans to be reaped.
      options: --privileged --init --ulimit memlock=-1 --shm-size 2g
    steps:
      - name: Install what the next two steps need
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends bzip2 ca-certificates git
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the ABI test needs the released commit
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: ./dev ${{ matrix.command }}
