// Builds the addon, with its real Metal backend and shaders, against the simulator.
// Usage: node tools/metal-sim/build.js [--sanitize=address,undefined|thread] [-- COMMAND...]
// COMMAND then runs with the environment that makes it load that build.

const { spawnSync } = require('node:child_process');
const fs = require('node:fs');
const { basename, dirname, join, relative, resolve } = require('node:path');
const { parseArgs } = require('node:util');
const { shaderSource, writeShaderHeader } = require('../../scripts/embed-shaders');
const { nativeSources } = require('../../scripts/native-sources');
const { compileShader } = require('./compiler');
const { make } = require('./building/make');
const toolchain = require('./building/toolchain');

const { HOST_FLAGS, ROOT, canBuildSimulator, clang, nodeIncludes, runClang } = toolchain;

const CXX = ['-std=c++20', '-fPIC', '-ffp-contract=off', '-Wall', '-Wextra', '-Werror'];
// No packaged runtime has ARC, so objc/ implements the little of this ABI that is needed.
const OBJC = [
  ...['-fobjc-runtime=gnustep-2.0', '-Xclang', '-fobjc-dispatch-method=legacy', '-fblocks'],
  ...['-Wno-nullability-completeness', '-Itools/metal-sim/include'],
];
const NAPI = ['-DNAPI_VERSION=8', '-DNAPI_CPP_EXCEPTIONS', '-fvisibility=hidden'];

/** @param {string[]} folders of the simulator */
const filesIn = (...folders) =>
  folders.flatMap((folder) =>
    fs.readdirSync(join(__dirname, folder)).map((file) => join(__dirname, folder, file)),
  );

/** One variant of the simulator, and of the addons that are built against it. */
class Build {
  /** @type {{ directory: string, file: string, arguments: string[] }[]} */
  commands = [];
  /** @type {Promise<string> | undefined} */
  #runtime;

  /** @param {string} sanitize what follows -fsanitize=, or nothing */
  constructor(sanitize = '') {
    this.folder = join(ROOT, 'build', ['sim', ...sanitize.split(',').filter(Boolean)].join('-'));
    this.sanitizers = sanitize
      ? [`-fsanitize=${sanitize}`, '-fno-sanitize=vptr,function', '-fno-sanitize-recover=all']
      : [];
    this.optimization = sanitize
      ? ['-O1', '-gline-tables-only', '-fno-omit-frame-pointer']
      : ['-O2'];
  }

  /**
   * @param {string} source
   * @param {string} folder
   * @param {string[]} flags
   */
  #compile(source, folder, flags) {
    const file = relative(ROOT, resolve(ROOT, source));
    const output = join(folder, `${file.replaceAll('../', '')}.o`);
    const arc = file.endsWith('.no-arc.mm') ? [] : ['-fobjc-arc', '-fobjc-arc-exceptions'];
    const language = file.endsWith('.mm') ? [...OBJC, ...arc] : [];
    const args = [...CXX, ...this.optimization, ...language, ...flags, '-c', file];
    this.commands.push({ directory: ROOT, file, arguments: [clang().command, ...args] });
    return make({
      output,
      recipe: [clang(), args],
      inputs: [],
      run: (path) => runClang([...args, '-MMD', '-MF', `${output}.d`, '-MT', 'object', '-o', path]),
    });
  }

  /**
   * @param {string} output
   * @param {Promise<string>[]} steps
   * @param {string[]} flags
   */
  async #link(output, steps, flags) {
    const results = await Promise.allSettled(steps);
    const errors = results.flatMap((each) => (each.status === 'rejected' ? each.reason : []));
    if (errors.length > 0) throw new Error(errors.map(({ message }) => message).join('\n'));
    const inputs = await Promise.all(steps);
    const args = ['-shared', '-pthread', '-Wl,-z,nodelete', ...flags, ...inputs];
    return make({ output, recipe: args, inputs, run: (path) => runClang([...args, '-o', path]) });
  }

  /** The library that stands in for Apple's frameworks. All addons in a process share it. */
  runtime() {
    // The sanitizers cannot follow gpu/ from stack to stack. It checks the shaders itself.
    const flagsOf = (/** @type {string} */ source) => [
      '-Itools/metal-sim',
      ...(basename(dirname(source)) === 'gpu' ? ['-O2', ...HOST_FLAGS] : this.sanitizers),
    ];
    this.#runtime ??= this.#link(
      join(this.folder, 'libmetalsim.so'),
      filesIn('control', 'gpu', 'metal', 'objc')
        .filter((source) => /\.(cc|mm)$/.test(source))
        .map((source) => this.#compile(source, join(this.folder, 'obj'), flagsOf(source))),
      ['-Wl,-soname,libmetalsim.so', '-Wl,-Bsymbolic-functions'],
    );
    return this.#runtime;
  }

  /** @param {Omit<AddonOptions, 'sanitize'>} options */
  async addon({ name, sources, shader, includes = [] }) {
    const folder = join(this.folder, 'obj', name);
    const flags = [
      ...NAPI,
      ...this.sanitizers,
      ...[relative(ROOT, folder), ...includes].map((path) => `-I${path}`),
      ...nodeIncludes().flatMap((path) => ['-isystem', path]),
    ];
    const kernels = [];
    if (shader) {
      await make({
        output: join(folder, 'shader-source.h'),
        recipe: shader,
        inputs: [require.resolve('../../scripts/embed-shaders')],
        run: async (path) => writeShaderHeader(path, shader),
      });
      const output = join(ROOT, 'build', 'sim', 'obj', name, 'shader.o');
      const inputs = filesIn('compiler', 'msl');
      const run = (/** @type {string} */ path) => compileShader(shader, path);
      kernels.push(make({ output, recipe: [clang(), shader], inputs, run }));
    }
    // With the sanitizers' checks, optimizing the CPU's kernels takes longer than it saves.
    const isUnoptimized = (/** @type {string} */ source) =>
      this.sanitizers.length > 0 && source.includes('/cpu/isa/');
    const objects = sources.map((source) =>
      this.#compile(source, folder, isUnoptimized(source) ? [...flags, '-O0'] : flags),
    );
    const output = join(this.folder, `${name}.node`);
    return this.#link(output, [...kernels, ...objects, this.runtime()], ['-Wl,-rpath,$ORIGIN']);
  }
}

/**
 * @typedef {object} AddonOptions
 * @property {string} name
 * @property {string[]} sources .cc and .mm files, absolute or from the package's root
 * @property {string} [shader] MSL. The sources get it as metalkv::kShaderSource in "shader-source.h"
 * @property {string[]} [includes] folders of headers
 * @property {string} [sanitize]
 */

/**
 * Builds an addon of your own. It shares its Metal device with the simulator's metal_kv.node.
 * @param {AddonOptions} options
 * @returns {Promise<string>} its path
 */
function buildAddon({ sanitize = process.env.METAL_SIM_SANITIZE, ...options }) {
  return new Build(sanitize).addon(options);
}

/**
 * Builds metal_kv.node, and compile_commands.json beside it.
 * @param {{ sanitize?: string }} options
 * @returns {Promise<string>} its path
 */
async function buildSimulator({ sanitize = process.env.METAL_SIM_SANITIZE } = {}) {
  const build = new Build(sanitize);
  try {
    return await build.addon({
      name: 'metal_kv',
      sources: [
        ...nativeSources('common'),
        ...nativeSources('metal'),
        ...filesIn('addon').filter((file) => file.endsWith('.cc')),
      ],
      shader: shaderSource(),
      includes: ['src-native', 'shaders', 'include', 'tools/metal-sim'],
    });
  } finally {
    fs.mkdirSync(build.folder, { recursive: true });
    fs.writeFileSync(join(build.folder, 'compile_commands.json'), JSON.stringify(build.commands));
  }
}

/**
 * What Node needs in its environment to load a sanitized build.
 * @param {string} sanitize
 * @returns {Record<string, string>}
 */
function sanitizerEnvironment(sanitize) {
  if (!sanitize) return {};
  const others = sanitize.includes('thread') ? 'tsan' : 'ubsan_standalone';
  return {
    METAL_SIM_SANITIZE: sanitize,
    LD_PRELOAD: toolchain.sanitizerRuntime(sanitize.includes('address') ? 'asan' : others),
    // Node itself leaks at exit, and is not instrumented.
    ASAN_OPTIONS: 'detect_leaks=0:allocator_may_return_null=1',
    UBSAN_OPTIONS: 'print_stacktrace=1',
    TSAN_OPTIONS: 'halt_on_error=1:ignore_noninstrumented_modules=1:allocator_may_return_null=1',
  };
}

async function main() {
  const { values, positionals } = parseArgs({
    options: { sanitize: { type: 'string', default: '' } },
    allowPositionals: true,
  });
  const addon = await buildSimulator(values);
  const [command, ...args] = positionals;
  if (!command) return console.log(relative(process.cwd(), addon));
  const env = { ...process.env, ...sanitizerEnvironment(values.sanitize), METAL_KV_ADDON: addon };
  process.exitCode = spawnSync(command, args, { env, stdio: 'inherit' }).status ?? 1;
}

module.exports = { buildAddon, buildSimulator, canBuildSimulator };

if (require.main === module) {
  main().catch((error) => {
    console.error(error.message);
    process.exitCode = 1;
  });
}
