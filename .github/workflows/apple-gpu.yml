# What only a Mac can tell: whether Apple's compiler and validation accept the Metal backend, and how
# it does beside MLX. It is apart from test.yml because a release packs all the artifacts of its run.
name: Apple GPU

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  apple-gpu:
    name: Validation and benchmark on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    defaults:
      run:
        shell: bash # with pipefail
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 20
          cache: npm
      - uses: actions/setup-python@v6
        with:
          python-version: '3.12'
      - run: npm run build
      - run: mkdir reports && node dist/cli/main.js doctor 2>&1 | tee reports/doctor.txt
      - name: Compile the shaders with Apple's compiler
        if: ${{ !cancelled() }}
        run: |
          if xcrun -sdk macosx metal --version; then
            node scripts/apple/compile-shaders.js 2>&1 | tee reports/shaders.txt
          else
            echo "::notice::This runner has no Metal toolchain"
          fi
      # Validation writes a banner to stderr, so tests that read a process's stderr are left out.
      - name: Test with API and shader validation
        if: ${{ !cancelled() }}
        run: npm test -- test/metal/ test/caches test/engine/kernels 2>&1 | tee reports/validation.txt
        env:
          METAL_KV_TEST_BACKENDS: metal
          MTL_DEBUG_LAYER: 1
          MTL_SHADER_VALIDATION: 1
          MTL_SHADER_VALIDATION_REPORT_TO_STDERR: 1
          MTL_SHADER_VALIDATION_ABORT_ON_FAULT: 1
      - name: Measure beside MLX
        if: ${{ !cancelled() }}
        run: |
          npm run bench -- --install-peers
          npm run --silent bench -- --json decode compute append batch \
            2> >(tee reports/bench.txt >&2) > reports/bench.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports-${{ matrix.os }}
          path: reports
