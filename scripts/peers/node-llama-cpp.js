// Installs node-llama-cpp for tests and benchmarks, apart from the package's own dependencies, and
// makes a real model for it. Usage: node scripts/peers/node-llama-cpp.js [f32|f16|q8_0]...

const { existsSync } = require('node:fs');
const { join } = require('node:path');
const { pathToFileURL } = require('node:url');
const manifest = require('../../test/node-llama-cpp/package.json');
const { ROOT, run, runScript } = require('../run');
const { makeWithPython } = require('./python');

const PROJECT = join(ROOT, 'test', 'node-llama-cpp');
const PACKAGE_FOLDER = join(PROJECT, 'node_modules', 'node-llama-cpp');
const VERSION = manifest.dependencies['node-llama-cpp'];

/** The build of llama.cpp for this machine's CPU. Apple Silicon has only one, with Metal in it. */
function binaryPackage() {
  if (process.platform !== 'darwin') return `@node-llama-cpp/linux-${process.arch}`;
  return `@node-llama-cpp/${process.arch === 'arm64' ? 'mac-arm64-metal' : 'mac-x64'}`;
}

function isInstalled() {
  const binary = join(PROJECT, 'node_modules', binaryPackage(), 'package.json');
  return existsSync(binary) && require(binary).version === VERSION;
}

function install() {
  if (isInstalled()) return;
  const binary = `${binaryPackage()}@${VERSION}`;
  run('npm', ['install', '--prefix', PROJECT, '--no-save', '--no-audit', '--no-fund', binary]);
}

/**
 * The module, for code outside test/node-llama-cpp. The caller says what it needs of it.
 * @returns {Promise<unknown>}
 */
function importNodeLlamaCpp() {
  return import(pathToFileURL(require.resolve('node-llama-cpp', { paths: [PROJECT] })).href);
}

/**
 * Where this script puts SmolLM2-135M-Instruct.
 * @param {string} type of its matrices
 */
function smolLm2Path(type) {
  return join(ROOT, 'build', 'gguf', `smollm2-${type}.gguf`);
}

/** @param {string} type */
function makeSmolLm2(type) {
  const packages = ['gguf', 'huggingface_hub', 'ml_dtypes', 'numpy', 'safetensors'];
  makeWithPython(smolLm2Path(type), { script: 'smollm2-gguf.py', args: [type], packages });
}

module.exports = {
  importNodeLlamaCpp,
  install,
  isInstalled,
  makeSmolLm2,
  PACKAGE_FOLDER,
  smolLm2Path,
  VERSION,
};

if (require.main === module) {
  runScript(() => {
    install();
    process.argv.slice(2).forEach(makeSmolLm2);
  });
}
