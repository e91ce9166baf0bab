# For a tag such as v1.2.3: packs a tarball with a prebuild for each platform, tries it on each, and
# attaches it to a draft release. `npm publish TARBALL` then publishes exactly what was tried.
name: Release

on:
  push:
    tags: ['v*']

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  prebuild:
    runs-on: ${{ matrix.os }}
    strategy:
      matrix:
        include:
          - { target: darwin-arm64, os: macos-15 }
          - { target: darwin-x64, os: macos-15-intel }
          - { target: linux-arm64, os: ubuntu-24.04-arm }
          - { target: linux-x64, os: ubuntu-24.04 }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v2
        if: runner.os == 'Linux'
      - run: npm run build:prebuild
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: build/Release/metal_kv.node
          if-no-files-found: error

  pack:
    needs: prebuild
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 20
      - name: Check that the tag is the package's version
        run: test "$GITHUB_REF_NAME" = "v$(node -p "require('./package.json').version")"
      # Each artifact becomes a folder of its name, which is where the loader looks.
      - uses: actions/download-artifact@v5
        with:
          path: prebuilds
          pattern: '{darwin,linux}-*'
      - run: npm ci --ignore-scripts
      - run: npm pack
      - uses: actions/upload-artifact@v4
        with:
          name: tarball
          path: metal-kv-*.tgz
          if-no-files-found: error

  try:
    needs: pack
    runs-on: ${{ matrix.os }}
    strategy:
      matrix:
        os: [macos-15, macos-15-intel, ubuntu-24.04-arm, ubuntu-24.04]
    steps:
      - uses: actions/setup-node@v5
        with:
          node-version: latest
      - uses: actions/download-artifact@v5
        with:
          name: tarball
      - name: Install without compiling, and check every kernel
        run: |
          npm install --ignore-scripts ./metal-kv-*.tgz
          npx --no metal-kv doctor

  release:
    needs: [test, try]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: tarball
      - run: gh release create "$GITHUB_REF_NAME" metal-kv-*.tgz --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
