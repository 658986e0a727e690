name: test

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
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default. 3.10 is for the test of the oldest versions that we declare.
          python-version: |
            3.10
            3.11
          cache: pip
          cache-dependency-path: tests/requirements/*.txt
      - name: Install the shells whose completion is tested
        run: sudo apt-get update && sudo apt-get install --yes fish zsh
      - run: make test-all
