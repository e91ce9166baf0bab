// Builds the CPU backend's kernel tests into build/ and runs them. No addon is involved.
//
// Usage: node test/native/run.js [--neon] [--asan] [--tsan] [--seed N]
//   --neon  cross-compile for arm64, and run under qemu-aarch64
//   --asan  with the address and undefined-behaviour sanitizers
//   --tsan  with the thread sanitizer
// Each flag is a build of its own. CXX names the compiler, and CXX_ARM64 the cross-compiler.

const { spawn } = require('node:child_process');
const { once } = require('node:events');
const { mkdirSync, readdirSync } = require('node:fs');
const { availableParallelism } = require('node:os');
const { join } = require('node:path');
const { parseArgs } = require('node:util');
const { nativeSources } = require('../../scripts/native-sources');

const ROOT = join(__dirname, '..', '..');
const TIME_LIMIT_MS = 10 * 60 * 1000;
const FLAGS = '-std=c++20 -ffp-contract=off -Isrc-native -Wall -Wextra -Werror -pthread'.split(' ');
const ASAN_FLAGS = ['-fsanitize=address,undefined', '-fno-sanitize-recover=all'];

const host = (process.env.CXX ?? 'c++').split(' ');
const cross = (process.env.CXX_ARM64 ?? 'aarch64-linux-gnu-g++').split(' ');

/**
 * @typedef {object} Variant
 * @property {string[]} compiler with this build's own flags
 * @property {string[]} [kernelFlags] for the files that instantiate the kernels
 * @property {string} [isa] the one instruction set to test; by default, all that the machine has
 * @property {string[]} launcher what runs the program, if it cannot run by itself
 * @property {number} thinning slow builds run only every nth seed
 */

/** @type {Record<string, Variant>} */
const VARIANTS = {
  plain: { compiler: [...host, '-O3'], launcher: [], thinning: 1 },
  neon: {
    compiler: [...cross, '-O1', '-static'],
    kernelFlags: ['-O3'],
    isa: 'neon',
    launcher: ['qemu-aarch64'],
    thinning: 4,
  },
  asan: {
    compiler: [...host, '-O1', '-g1', ...ASAN_FLAGS],
    kernelFlags: ['-O0'], // optimizing them with these checks takes longer than it saves
    launcher: [],
    thinning: 4,
  },
  tsan: { compiler: [...host, '-O1', '-g1', '-fsanitize=thread'], launcher: [], thinning: 8 },
};

/** @param {string[]} command */
async function execute([program, ...args]) {
  const child = spawn(program, args, { cwd: ROOT, stdio: 'inherit', timeout: TIME_LIMIT_MS });
  const [code, signal] = await once(child, 'exit');
  if (code !== 0) throw new Error(`${program} ended with ${signal ?? `code ${code}`}`);
}

/** @param {string} name a key of VARIANTS @returns {Promise<string>} the program's path */
async function build(name) {
  const { kernelFlags = [], isa = '' } = VARIANTS[name];
  const compiler = [...VARIANTS[name].compiler, ...FLAGS];
  const folder = join(ROOT, 'build', 'kernel-tests', name);
  mkdirSync(folder, { recursive: true });
  const sources = [
    ...nativeSources('common').filter((source) => /^src-native\/(core|cpu)\//.test(source)),
    ...readdirSync(__dirname)
      .filter((file) => file.endsWith('.cc'))
      .map((file) => `test/native/${file}`),
  ];
  /** @param {string} source */
  const objectOf = (source) => join(folder, `${source.replaceAll('/', '-')}.o`);

  const waiting = sources.values();
  const compileRest = async () => {
    for (const source of waiting) {
      const isTested = source.includes(`/isa/${isa}`);
      const extra = isTested ? kernelFlags : source.includes('/isa/') ? ['-O0'] : [];
      await execute([...compiler, ...extra, '-c', source, '-o', objectOf(source)]);
    }
  };
  await Promise.all(Array.from({ length: availableParallelism() }, compileRest));
  const program = join(folder, 'kernel-tests');
  await execute([...compiler, ...sources.map(objectOf), '-o', program]);
  return program;
}

async function main() {
  const { seed, ...chosen } = parseArgs({
    options: {
      neon: { type: 'boolean' },
      asan: { type: 'boolean' },
      tsan: { type: 'boolean' },
      seed: { type: 'string' },
    },
  }).values;
  const names = Object.keys(chosen);
  for (const name of names.length > 0 ? names : ['plain']) {
    console.log(`Kernel tests: ${name}`);
    const { launcher, thinning, isa = '' } = VARIANTS[name];
    await execute([...launcher, await build(name), seed ?? '1', String(thinning), isa]);
  }
}

main().catch((error) => {
  console.error(`The kernel tests failed: ${error.message}`);
  process.exitCode = 1;
});
