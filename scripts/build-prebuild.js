// `npm run build:prebuild`: compiles build/Release/metal_kv.node so that it loads wherever Node's own
// binary does. On Linux that takes micromamba, for a compiler with Node's glibc.

const { execFileSync } = require('node:child_process');
const { join } = require('node:path');
const { buildNative } = require('./build-native');
const { ROOT, run, runScript } = require('./run');
const { installDependencies } = require('./setup');

/** The symbols that the official Node 20 needs: those of glibc 2.28, and of GCC 5's libraries. */
const NODE_NEEDS = { GLIBC: '2.28', GLIBCXX: '3.4.21', CXXABI: '1.3.9', GCC: '4.8.0' };
const TOOLCHAIN = join(ROOT, 'build/prebuild-toolchain');

/** @param {string} name */
const program = (name) => join(TOOLCHAIN, 'bin', name);

/** @param {string} addon */
function checkSymbolVersions(addon) {
  const listing = execFileSync('readelf', ['--version-info', addon], { encoding: 'utf8' });
  const limits = new Map(Object.entries(NODE_NEEDS));
  const newer = [...listing.matchAll(/Name: ([A-Z]+)_(\S+)/g)].filter(
    ([, library, version]) =>
      version.localeCompare(limits.get(library) ?? '', 'en', { numeric: true }) > 0,
  );
  if (newer.length === 0) return;
  const names = newer.map(([, library, version]) => `${library}_${version}`);
  throw new Error(`The addon needs what Node does not: ${names.join(', ')}`);
}

function buildForLinux() {
  const platform = process.arch === 'arm64' ? 'linux-aarch64' : 'linux-64';
  run('micromamba', [
    ...['create', '--quiet', '--yes', '--prefix', TOOLCHAIN, '--override-channels'],
    ...['-c', 'conda-forge', 'gxx=13', `sysroot_${platform}=${NODE_NEEDS.GLIBC}`, 'patchelf'],
  ]);
  Object.assign(process.env, {
    CC: program('gcc'),
    CXX: program('g++'),
    // C++20 needs a newer library than old systems have, so the addon has a hidden copy of its own.
    LDFLAGS: '-static-libstdc++ -Wl,--exclude-libs,ALL,--strip-debug',
  });
  const addon = buildNative();
  // This compiler tells the loader to search its own folder, which users do not have.
  run(program('patchelf'), ['--remove-rpath', addon]);
  checkSymbolVersions(addon);
}

runScript(() => {
  installDependencies();
  // For macOS, binding.gyp names the oldest version.
  if (process.platform === 'linux') buildForLinux();
  else buildNative();
});
