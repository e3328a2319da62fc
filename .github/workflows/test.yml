name: test
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0  # the tests of upgrades build earlier releases
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3
      - run: scripts/test --guest
