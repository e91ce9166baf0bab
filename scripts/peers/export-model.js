// Readies what the example server's tests and the first-token benchmark need: the example's own
// dependencies, and a real chat model as ONNX. Usage: node scripts/peers/export-model.js

const { existsSync } = require('node:fs');
const { basename, join } = require('node:path');
const { runScript } = require('../run');
const { EXAMPLE, isInstalled, setUpExamples } = require('../setup-examples');
const { makeWithPython } = require('./python');

const MODEL = 'HuggingFaceTB/SmolLM2-135M-Instruct';
const PACKAGES = ['huggingface_hub', 'ml_dtypes', 'numpy', 'onnx', 'safetensors'];

const MODEL_FOLDER = join(EXAMPLE, 'models', basename(MODEL));

function isReady() {
  return isInstalled() && existsSync(MODEL_FOLDER);
}

function prepare() {
  setUpExamples();
  makeWithPython(MODEL_FOLDER, { script: 'export-onnx.py', args: [MODEL], packages: PACKAGES });
}

module.exports = { EXAMPLE, isReady, MODEL_FOLDER };

if (require.main === module) runScript(prepare);
