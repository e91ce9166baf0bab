name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  apple-silicon:
    name: ${{ matrix.os }}, Node ${{ matrix.node }}, ${{ matrix.build }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-15, node: 20, build: node-gyp }
          - { os: macos-15, node: 20, build: cmake-js }
          - { os: macos-26, node: latest, build: node-gyp }
          - { os: macos-26, node: latest, build: cmake-js }
    env:
      # With this, Metal that cannot be opened is an error, and never a fall back to the CPU.
      METAL_KV_TEST_BACKENDS: cpu,metal
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: ${{ matrix.node }}
          cache: npm
      - run: npm run build
      - run: node scripts/peers/node-llama-cpp.js
      - name: Build with cmake-js, and test that addon
        if: matrix.build == 'cmake-js'
        run: |
          npm run build:cmake
          echo "METAL_KV_ADDON=$PWD/build/cmake/Release/metal_kv.node" >> "$GITHUB_ENV"
      - run: node dist/cli/main.js doctor
      - run: npm start
        env:
          METAL_KV_BACKEND: metal
      - run: npm test
        if: ${{ !cancelled() }}
      - run: npm run test:slow
        if: ${{ !cancelled() }}
      - run: npm run test:node-llama-cpp
        if: ${{ !cancelled() }}
      - run: npm run test:install
        if: ${{ !cancelled() && matrix.build == 'node-gyp' }}

  linux:
    runs-on: ubuntu-24.04
    container: node:20-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: bash .ci/run
      - run: npm run test:models
      - run: npm run test:server
      - run: METAL_KV_TEST_MODEL=1 npx jest test/docs -t 'needs model'
      - run: npm run build:cmake
      - run: node dist/cli/main.js doctor
        env:
          METAL_KV_ADDON: build/cmake/Release/metal_kv.node
      - run: npm run build:prebuild && node dist/cli/main.js doctor
