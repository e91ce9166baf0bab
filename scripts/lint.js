// `npm run lint`: every linter, on all code that git does not ignore.
// Usage: node scripts/lint.js [--only LINTER]... [PATH...]

const { execFile, spawnSync } = require('node:child_process');
const { existsSync } = require('node:fs');
const { availableParallelism } = require('node:os');
const { join, resolve } = require('node:path');
const { parseArgs } = require('node:util');
const { nodeIncludes } = require('../tools/metal-sim/building/toolchain');
const { writeShaderHeader } = require('./embed-shaders');
const { ROOT, runScript, tool } = require('./run');
const { buildTypeScript } = require('./setup');

/** Other versions format and judge differently. Before 22, clang-tidy also checks system headers. */
const LLVM_VERSIONS = { 'clang-format': 19, 'clang-tidy': 22 };
const GENERATED = 'build/lint';

/** @typedef {[command: string, ...args: string[]]} Job */

/** @param {keyof typeof LLVM_VERSIONS} name */
function llvmTool(name) {
  const version = LLVM_VERSIONS[name];
  const found = [`${name}-${version}`, name].find((command) => {
    const { stdout } = spawnSync(command, ['--version'], { encoding: 'utf8' });
    return stdout?.includes(`version ${version}.`);
  });
  if (found) return found;
  throw new Error(`Linting needs ${name} ${version} (Debian: ${name}-${version})`);
}

/**
 * What clang-tidy needs to parse a file. Objective-C++ is read against the simulator's headers.
 * @param {string} file
 */
function compilerFlags(file) {
  const folders = ['src-native', 'shaders', 'include', 'tools/metal-sim', GENERATED];
  const objc = ['-fobjc-runtime=gnustep-2.0', '-fblocks', '-Itools/metal-sim/include'];
  // Following calls makes the analyzer several times slower, so only the product gets that. Its
  // usual budget is three times this one, and goes on more paths through the same code.
  const analysis = file.startsWith('src-native/') ? 'max-nodes=75000' : 'mode=shallow';
  return [
    ...['-std=c++20', '-w', '-DNAPI_VERSION=8', '-DNAPI_CPP_EXCEPTIONS'],
    ...folders.map((folder) => `-I${folder}`),
    ...nodeIncludes().flatMap((folder) => ['-isystem', folder]),
    ...(file.endsWith('.mm') ? objc : []),
    ...(/(?<!\.no-arc)\.mm$/.test(file) ? ['-fobjc-arc'] : []),
    ...['-Xclang', '-analyzer-config', '-Xclang', analysis],
    ...(file.endsWith('/neon.cc') ? ['--target=aarch64-linux-gnu'] : []),
  ];
}

/** @type {Record<string, { takes: RegExp, jobs(files: string[]): Job[] }>} */
const LINTERS = {
  eslint: {
    takes: /\.[cm]?[jt]s$/,
    jobs: (files) => [[tool('eslint'), '--max-warnings=0', ...files]],
  },
  prettier: {
    takes: /\.([cm]?[jt]s|json|md|ya?ml|html)$/,
    jobs: (files) => [[tool('prettier'), '--check', ...files]],
  },
  tsc: { takes: /\.[cm]?[jt]s$/, jobs: () => [[tool('tsc'), '-p', '.']] },
  'clang-format': {
    takes: /\.(cc|h|mm|metal)$|\/metal_stdlib$/,
    jobs: (files) => [[llvmTool('clang-format'), '--dry-run', '--Werror', ...files]],
  },
  'clang-tidy': {
    takes: /\.(cc|mm)$/,
    jobs(files) {
      if (process.platform !== 'linux') {
        console.log('clang-tidy is NOT run: it needs the simulator, and so Linux.');
        return [];
      }
      writeShaderHeader(join(ROOT, GENERATED, 'shader-source.h'));
      const command = llvmTool('clang-tidy');
      return files.map((file) => [command, '--quiet', file, '--', ...compilerFlags(file)]);
    },
  },
};

/** @param {string[]} paths files and folders; none for the whole tree */
function filesIn(paths) {
  const listing = ['ls-files', '-z', '--cached', '--others', '--exclude-standard', '--'];
  const args = [...listing, ...paths.map((path) => resolve(path))];
  const { stdout } = spawnSync('git', args, { cwd: ROOT, encoding: 'utf8' });
  const files = stdout.split('\0').filter((file) => file && existsSync(join(ROOT, file)));
  if (files.length === 0) throw new Error(`git knows no files in ${paths.join(', ') || ROOT}`);
  return files;
}

/**
 * Prints what a job said only if it fails.
 * @param {Job} job
 * @returns {Promise<boolean>} whether it passed
 */
function passes([command, ...args]) {
  return new Promise((settle) => {
    execFile(command, args, { cwd: ROOT, maxBuffer: Infinity }, (error, stdout, stderr) => {
      if (error) console.error((stdout + stderr).trim() || error.message);
      settle(!error);
    });
  });
}

async function main() {
  const { values, positionals } = parseArgs({
    options: { only: { type: 'string', multiple: true, default: Object.keys(LINTERS) } },
    allowPositionals: true,
  });
  const unknown = values.only.find((name) => !Object.hasOwn(LINTERS, name));
  if (unknown) throw new Error(`${unknown} is none of ${Object.keys(LINTERS).join(', ')}`);
  // The examples and benchmarks import the package by its name, and so need its declarations.
  buildTypeScript();

  const files = filesIn(positionals);
  const jobs = values.only.flatMap((name) => {
    const own = files.filter((file) => LINTERS[name].takes.test(file));
    return own.length === 0 ? [] : LINTERS[name].jobs(own).map((job) => ({ name, job }));
  });
  const waiting = jobs.values();
  const failed = new Set();
  const runRest = async () => {
    for (const { name, job } of waiting) if (!(await passes(job))) failed.add(name);
  };
  await Promise.all(Array.from({ length: availableParallelism() }, runRest));
  if (failed.size > 0) throw new Error(`Failed: ${[...failed].join(', ')}`);
  console.log(`Clean: ${[...new Set(jobs.map(({ name }) => name))].join(', ') || 'no such code'}`);
}

runScript(main);
