name: CI

on:
  push:
    branches: [main]
  pull_request:
  # Nothing is locked or cached, so this finds what the week's new releases have broken.
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tox:
    name: ${{ matrix.envs }} (${{ matrix.os }}, ${{ matrix.python }})
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
        envs: [tests]
        include:
          - {os: ubuntu-latest, python: "3.12", envs: tests}
          - {os: ubuntu-latest, python: "3.11", envs: lowest}
          - {os: ubuntu-latest, python: "3.11", envs: "lint,types,types-windows,docs"}
          - {os: ubuntu-latest, python: "3.11", envs: "interop,conformance,soak", servers: true}
    steps:
      - name: Keep the files' line ends
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.servers
        uses: actions/setup-node@v5
        with:
          node-version: 22
      - if: matrix.servers
        name: Install Redis and the proxies
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends redis-server nginx-light tinyproxy-bin
      - run: python -m pip install tox tox-uv
      - run: tox run -e "${{ matrix.envs }}"
