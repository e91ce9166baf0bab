// Compiles and links the addon for macOS 13 with binding.gyp's own commands and warnings as errors,
// then checks the Mach-O file. Needs clang, lld and LLVM's tools.
// Usage: node scripts/apple/check-link.js [arm64|x64]

const fs = require('node:fs');
const { availableParallelism } = require('node:os');
const { join } = require('node:path');
const { clang } = require('../../tools/metal-sim/building/toolchain');
const { ROOT, STAND_INS, run, runCheck } = require('./shared');
const { COMPILER, LIBSYSTEM, configureGyp, makePackage, setUpToolchain } = require('./toolchain');

const arch = process.argv[2] ?? 'arm64';
const machine = arch === 'x64' ? 'x86_64' : arch;
const env = setUpToolchain();
const folder = makePackage(`link-${arch}`, {
  'binding.gyp': fs.readFileSync(join(ROOT, 'binding.gyp'), 'utf8'),
});

const wordsOf = (/** @type {string[]} */ ...files) =>
  new Set(files.flatMap((file) => fs.readFileSync(file, 'utf8').match(/[\w$]+/g) ?? []));
const libSystem = wordsOf(LIBSYSTEM);
const frameworks = wordsOf(
  join(STAND_INS, 'Metal/Metal.h'),
  join(STAND_INS, 'Foundation/Foundation.h'),
);

// Node, the Objective-C runtime, libc++ with its ABI library, and the builtins of compiler-rt.
const PROVIDED =
  /^_(napi_|node_api_|objc_|__cxa_|__gxx_|__dynamic_cast|__cpu_model|__isPlatformVersionAtLeast|_Z(T[VTIS]|NK?)?N?(St|10__cxxabi)|_Z(nw|na|dl|da))/;

/**
 * Addons are linked with `-undefined dynamic_lookup`, so a missing symbol would show only on a Mac.
 * @param {string} symbol
 */
function isProvided(symbol) {
  const name = symbol.replace(/^_(OBJC_CLASS_\$_)?/, '');
  return libSystem.has(symbol) || frameworks.has(name) || PROVIDED.test(symbol);
}

/** @param {string} path */
function checkBundle(path) {
  const tool = (/** @type {string} */ name, /** @type {string[]} */ ...args) =>
    run(run(clang().command, [`-print-prog-name=${name}`]).trim(), [...args, path]);
  const headers = tool('llvm-objdump', '--macho', '--private-headers');
  const symbols = (/** @type {string[]} */ ...args) =>
    tool('llvm-nm', '--just-symbol-name', ...args)
      .split('\n')
      .filter(Boolean);

  const problems = symbols('--undefined-only')
    .filter((symbol) => !isProvided(symbol))
    .map((symbol) => `nothing defines ${symbol}`);
  const kind = new RegExp(`MH_MAGIC_64 +${machine} .* BUNDLE`, 'i');
  if (!kind.test(headers)) problems.push(`it is not a bundle for ${machine}`);
  if (!/minos 13\.0\b/.test(headers)) problems.push('it is not for macOS 13.0');
  if (!symbols('--extern-only', '--defined-only').includes('_napi_register_module_v1')) {
    problems.push('it does not register with Node');
  }
  return problems;
}

function checkAddon() {
  configureGyp(folder, env, arch);
  // Nothing runs, and unoptimized code has the same warnings and needs no fewer symbols.
  const settings = [`CXX="${COMPILER}" -Werror`, 'CXXFLAGS=-O0'];
  run('make', [...settings, '--silent', `--jobs=${availableParallelism()}`], {
    cwd: join(folder, 'build'),
    env,
  });
  return checkBundle(join(folder, 'build/Release/metal_kv.node'));
}

/**
 * @param {string} input Objective-C++
 * @param {string} target
 */
function checkSample(input, target = '13.0') {
  const output = join(folder, 'sample.node');
  const flags = `-std=c++20 -Wall -Werror -arch ${machine} -mmacosx-version-min=${target} -bundle -undefined dynamic_lookup`;
  try {
    run(COMPILER, [...flags.split(' '), '-x', 'objective-c++', '-', '-o', output], { input, env });
  } catch (error) {
    return [/** @type {Error} */ (error).message];
  }
  return checkBundle(output);
}

runCheck(`the addon compiles and links for macOS 13 on ${machine}`, checkAddon, [
  [/unused variable/, () => checkSample('void f() { int x; }')],
  [/sys\/epoll.h' file not found/, () => checkSample('#include <sys/epoll.h>')],
  [
    /introduced in macOS 13\.4/,
    () => checkSample('#include <charconv>\nvoid f(char* s) { std::to_chars(s, s + 9, 1.0); }'),
  ],
  [
    /only available on macOS 15/,
    () =>
      checkSample('#import <Metal/Metal.h>\nid f() { return [MTLResidencySetDescriptor new]; }'),
  ],
  [/redefinition|typedef/, () => checkSample('#import <Metal/Metal.h>\nstruct Handle {};')],
  [
    /nothing defines __ZN7metalkv1gEv/,
    () => checkSample('namespace metalkv { void g(); void f() { g(); } }'),
  ],
  [/not for macOS 13.0\n.*does not register/, () => checkSample('', '14.0')],
]);
