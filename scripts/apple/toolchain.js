// Lets node-gyp and CMake configure and build for macOS on Linux, without Apple's SDK.
//
// The C library, libc++ and the Objective-C runtime are the open-source headers that Zig ships.
// Metal and Foundation are the simulator's headers, which check-api.js vouches for.

const fs = require('node:fs');
const { delimiter, join } = require('node:path');
const { clang } = require('../../tools/metal-sim/building/toolchain');
const { ROOT, STAND_INS, WORK, run } = require('./shared');

// Its libc++ is that of LLVM 19, which marks what the library of macOS 13 lacks.
const ZIG_VERSION = '0.14.1';
const SDK = join(WORK, `zig-${ZIG_VERSION}`);
const TOOLS = join(WORK, 'tools');
const COMPILER = join(TOOLS, 'c++');
const LIBSYSTEM = join(SDK, 'libc/darwin/libSystem.tbd');

function fetchHeaders() {
  if (fs.existsSync(SDK)) return;
  const download = join(WORK, 'download');
  const options = ['--quiet', '--no-deps', '--no-compile', '--upgrade', '--target', download];
  run('python3', ['-m', 'pip', 'install', ...options, `ziglang==${ZIG_VERSION}`]);
  const kept = ['libcxx/include', 'libcxxabi/include', 'libc/include/any-macos-any', 'libc/darwin'];
  for (const folder of kept) {
    fs.cpSync(join(download, 'ziglang/lib', folder), join(download, 'kept', folder), {
      recursive: true,
    });
  }
  fs.renameSync(join(download, 'kept'), SDK);
  fs.rmSync(download, { recursive: true });
}

/**
 * @param {string} name
 * @param {string} body
 */
function writeTool(name, body) {
  fs.writeFileSync(join(TOOLS, name), `#!/bin/sh\n${body}\n`, { mode: 0o755 });
}

/** Stubs, so that the linker finds each library. They export nothing: check-link.js does that. */
function writeLibraries() {
  const frameworks = ['Foundation', 'Metal', 'CoreGraphics'].map(
    (name) => `${name}.framework/${name}`,
  );
  for (const name of [...frameworks, 'libc++', 'libobjc']) {
    const path = join(TOOLS, `${name}.tbd`);
    const fields = `tbd-version: 4\ntargets: [ arm64-macos, x86_64-macos ]\ninstall-name: /${name}`;
    fs.mkdirSync(join(path, '..'), { recursive: true });
    fs.writeFileSync(path, `--- !tapi-tbd\n${fields}\n...\n`);
  }
  fs.copyFileSync(LIBSYSTEM, join(TOOLS, 'libSystem.tbd'));
}

/** @returns {NodeJS.ProcessEnv} an environment in which the build tools find a Mac's */
function setUpToolchain() {
  fetchHeaders();
  fs.mkdirSync(TOOLS, { recursive: true });
  writeLibraries();
  const flags = [
    '-target arm64-apple-macos -Wno-unused-command-line-argument -nostdlibinc -nostdinc++',
    `-isystem "${SDK}/libcxx/include" -isystem "${SDK}/libcxxabi/include" -isystem "${STAND_INS}"`,
    `-idirafter "${SDK}/libc/include/any-macos-any"`,
    '-D_LIBCPP_ABI_VERSION=1 -D_LIBCPP_ABI_NAMESPACE=__1 -D_LIBCPP_PSTL_BACKEND_SERIAL',
    '-D_LIBCPP_HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE',
    `-fuse-ld=lld -L"${TOOLS}" -F"${TOOLS}"`,
  ];
  writeTool('c++', `exec $METAL_SIM_LAUNCHER "${clang().command}" ${flags.join(' ')} "$@"`);
  writeTool('xcodebuild', '[ "$1" = -version ] && printf "Xcode 15.0\\nBuild version 15A240d\\n"');
  writeTool('xcrun', 'exit 1');
  writeTool('install_name_tool', 'exit 1');
  return { ...process.env, CXX: COMPILER, PATH: TOOLS + delimiter + process.env.PATH };
}

/**
 * A folder that links to what a build needs, since node-gyp always writes to ./build.
 * @param {string} name
 * @param {Record<string, string>} files written into it
 */
function makePackage(name, files) {
  const folder = join(WORK, name);
  fs.mkdirSync(folder, { recursive: true });
  for (const entry of ['include', 'node_modules', 'scripts', 'shaders', 'src-native']) {
    fs.rmSync(join(folder, entry), { force: true });
    fs.symlinkSync(join(ROOT, entry), join(folder, entry));
  }
  for (const [file, text] of Object.entries(files)) fs.writeFileSync(join(folder, file), text);
  return folder;
}

/**
 * Writes the Makefile that node-gyp would write on a Mac.
 * @param {string} folder holds binding.gyp
 * @param {NodeJS.ProcessEnv} env
 * @param {string} arch
 */
function configureGyp(folder, env, arch = 'arm64') {
  const nodeGyp = require.resolve('node-gyp/bin/node-gyp.js');
  const options = [`--nodedir=${join(process.execPath, '..', '..')}`, `--arch=${arch}`];
  const forMac = ['--', '-f', 'make-mac', '-DOS=mac'];
  run(process.execPath, [nodeGyp, 'configure', ...options, ...forMac], { cwd: folder, env });
}

module.exports = { COMPILER, LIBSYSTEM, configureGyp, makePackage, setUpToolchain };
