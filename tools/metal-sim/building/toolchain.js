// Finds and runs clang.
//
//   METAL_SIM_CXX       the clang++ to use
//   METAL_SIM_LAUNCHER  a program to run it with, such as ccache

const { spawn, spawnSync } = require('node:child_process');
const { existsSync } = require('node:fs');
const { dirname, join } = require('node:path');

const ROOT = join(__dirname, '..', '..', '..');
const OLDEST_CLANG = 19;

/** For code that runs shaders: on x86-64 this brings half-precision conversions and FMA. */
const HOST_FLAGS = process.arch === 'x64' ? ['-march=native'] : [];

// Under a sanitizer, Node has its runtime preloaded. The compiler must not.
const env = { ...process.env, LD_PRELOAD: '' };

/** @type {{ command: string, version: string } | null | undefined} */
let found;

function findClang() {
  if (found !== undefined) return found;
  const numbered = Array.from({ length: 12 }, (_, i) => `clang++-${OLDEST_CLANG + i}`);
  const chosen = process.env.METAL_SIM_CXX;
  for (const command of chosen ? [chosen] : [numbered[0], 'clang++', ...numbered.slice(1)]) {
    const version = spawnSync(command, ['-dumpversion'], { env, encoding: 'utf8' }).stdout?.trim();
    if (parseInt(version) >= OLDEST_CLANG) return (found = { command, version });
  }
  return (found = null);
}

/** Whether the simulator can be built here. */
function canBuildSimulator() {
  return process.platform === 'linux' && findClang() !== null;
}

function clang() {
  const compiler = findClang();
  if (!compiler) throw new Error(`The Metal simulator needs clang ${OLDEST_CLANG} or later`);
  return compiler;
}

/**
 * @param {string[]} args
 * @param {string} [input] for its standard input
 * @returns {Promise<string>} its standard output
 * @throws an Error with its diagnostics
 */
function runClang(args, input) {
  const launcher = input === undefined && process.env.METAL_SIM_LAUNCHER;
  const [command, ...rest] = [...(launcher ? [launcher] : []), clang().command, ...args];
  return new Promise((resolve, reject) => {
    const child = spawn(command, rest, { env, cwd: ROOT });
    let output = '';
    let diagnostics = '';
    child.stdout.setEncoding('utf8').on('data', (text) => (output += text));
    child.stderr.setEncoding('utf8').on('data', (text) => (diagnostics += text));
    child.on('error', reject);
    child.on('close', (code) => (code === 0 ? resolve(output) : reject(new Error(diagnostics))));
    // If clang stops reading early, its exit code and diagnostics say why.
    child.stdin.on('error', () => {}).end(input);
  });
}

/**
 * The path of one of the sanitizers' shared runtimes.
 * @param {'asan' | 'tsan' | 'ubsan_standalone'} name
 */
function sanitizerRuntime(name) {
  const arch = process.arch === 'x64' ? 'x86_64' : 'aarch64';
  const path = [`libclang_rt.${name}-${arch}.so`, `libclang_rt.${name}.so`]
    .map((file) => spawnSync(clang().command, [`-print-file-name=${file}`], { encoding: 'utf8' }))
    .map(({ stdout }) => stdout.trim())
    .find(existsSync);
  if (!path) throw new Error(`clang's ${name} runtime is missing (Debian: libclang-rt-dev)`);
  return path;
}

/** The folders of Node's and node-addon-api's headers. */
function nodeIncludes() {
  return [
    join(dirname(process.execPath), '..', 'include', 'node'),
    dirname(require.resolve('node-addon-api/napi.h')),
  ];
}

module.exports = {
  HOST_FLAGS,
  ROOT,
  canBuildSimulator,
  clang,
  nodeIncludes,
  runClang,
  sanitizerRuntime,
};
