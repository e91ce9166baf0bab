// Runs the Python scripts that prepare models.
//
//   METAL_KV_BENCH_PYTHON  a Python that already has their packages, in place of a new environment

const { existsSync, mkdirSync, mkdtempSync, renameSync, rmSync } = require('node:fs');
const { tmpdir } = require('node:os');
const { dirname, join } = require('node:path');
const { run } = require('../run');

/**
 * Makes an environment that lasts as long as this process.
 * @param {string[]} packages
 */
function makePython(packages) {
  const folder = mkdtempSync(join(tmpdir(), 'metal-kv-python-'));
  process.on('exit', () => rmSync(folder, { recursive: true, force: true }));
  run('python3', ['-m', 'venv', folder]);
  const python = join(folder, 'bin', 'python');
  run(python, ['-m', 'pip', 'install', '--quiet', '--no-compile', ...packages]);
  return python;
}

/**
 * Has a script of this folder write `output`, unless it exists. It appears only when it is whole.
 * @param {string} output a file or folder, whose path the script gets after `args`
 * @param {{ script: string, args: string[], packages: string[] }} recipe
 */
function makeWithPython(output, { script, args, packages }) {
  if (existsSync(output)) return;
  console.error(`Making ${output}, with a download from the Hugging Face hub...`);
  mkdirSync(dirname(output), { recursive: true });
  const partial = `${output}.partial`;
  const python = process.env.METAL_KV_BENCH_PYTHON || makePython(packages);
  run(python, [join(__dirname, script), ...args, partial]);
  renameSync(partial, output);
}

module.exports = { makeWithPython };
