// Readies what the example server's tests and the first-token benchmark need: the example's own
// dependencies, and a real chat model as ONNX. Usage: node scripts/peers/export-model.js
//
//   METAL_KV_BENCH_PYTHON  a Python that already has PACKAGES, in place of a new environment

const { existsSync, mkdtempSync, renameSync, rmSync } = require('node:fs');
const { tmpdir } = require('node:os');
const { basename, join } = require('node:path');
const { ROOT, run, runScript } = require('../run');
const { setUp } = require('../setup');

const MODEL = 'HuggingFaceTB/SmolLM2-135M-Instruct';
const PACKAGES = ['huggingface_hub', 'ml_dtypes', 'numpy', 'onnx', 'safetensors'];

const EXAMPLE = join(ROOT, 'examples', 'server');
const MODEL_FOLDER = join(EXAMPLE, 'models', basename(MODEL));

/** npm writes this file last. */
const isInstalled = () => existsSync(join(EXAMPLE, 'node_modules', '.package-lock.json'));

function isReady() {
  return isInstalled() && existsSync(MODEL_FOLDER);
}

function makePython() {
  const folder = mkdtempSync(join(tmpdir(), 'metal-kv-export-'));
  process.on('exit', () => rmSync(folder, { recursive: true, force: true }));
  run('python3', ['-m', 'venv', folder]);
  const python = join(folder, 'bin', 'python');
  run(python, ['-m', 'pip', 'install', '--quiet', '--no-compile', ...PACKAGES]);
  return python;
}

function prepare() {
  setUp();
  if (!isInstalled()) run('npm', ['ci', '--prefix', EXAMPLE, '--include=dev', '--no-audit']);
  if (existsSync(MODEL_FOLDER)) return;
  console.log(`Exporting ${MODEL}: a download of 270 MB, and 1 GB on disk.`);
  const partial = `${MODEL_FOLDER}.partial`;
  const python = process.env.METAL_KV_BENCH_PYTHON || makePython();
  run(python, [join(__dirname, 'export-onnx.py'), MODEL, partial]);
  renameSync(partial, MODEL_FOLDER);
}

module.exports = { EXAMPLE, isReady, MODEL_FOLDER };

if (require.main === module) runScript(prepare);
