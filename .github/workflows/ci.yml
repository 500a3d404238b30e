name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 5 * * 1" # A new JAX can break what no commit touched.

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.script }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { script: lint, python: "3.11" }
          - { script: docs build, python: "3.11" }
          - { script: test --all, python: "3.11" }
          - { script: test-install, python: "3.11" }
          - { script: test-newest, python: "3.12" }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip clones the checkout.
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - run: scripts/${{ matrix.script }}
