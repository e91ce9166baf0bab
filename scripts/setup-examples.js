// Brings a checkout up to date for the examples that run a real model. ONNX Runtime is large, so it
// is a dependency of examples/server alone.

const { existsSync, readFileSync } = require('node:fs');
const { join } = require('node:path');
const { ROOT, run, runScript } = require('./run');
const { setUp } = require('./setup');

const EXAMPLE = join(ROOT, 'examples', 'server');

/**
 * @param {string} file a lock file, which may be missing
 * @returns {Record<string, { version?: string, optional?: boolean }>}
 */
function packagesIn(file) {
  const path = join(EXAMPLE, file);
  return existsSync(path) ? JSON.parse(readFileSync(path, 'utf8')).packages : {};
}

/** When npm has finished, it lists what it installed. That may be from an older checkout. */
function isInstalled() {
  const installed = packagesIn('node_modules/.package-lock.json');
  return Object.entries(packagesIn('package-lock.json'))
    .filter(([path, { optional }]) => path.startsWith('node_modules/') && !optional)
    .every(([path, { version }]) => path in installed && installed[path].version === version);
}

function setUpExamples() {
  setUp();
  if (isInstalled()) return;
  console.error("Installing the examples' dependencies...");
  const quietly = ['--no-audit', '--no-fund', '--loglevel=error'];
  run('npm', ['ci', '--prefix', EXAMPLE, '--ignore-scripts', '--include=dev', ...quietly]);
}

module.exports = { EXAMPLE, isInstalled, setUpExamples };

if (require.main === module) runScript(setUpExamples);
