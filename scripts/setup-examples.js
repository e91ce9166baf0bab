// Brings a checkout up to date for the examples that run a real model. ONNX Runtime is large, so it
// is a dependency of examples/server alone.

const { statSync } = require('node:fs');
const { join } = require('node:path');
const { ROOT, run, runScript } = require('./run');
const { setUp } = require('./setup');

const EXAMPLE = join(ROOT, 'examples', 'server');

/** @param {string} file */
const modifiedAt = (file) => statSync(join(EXAMPLE, file), { throwIfNoEntry: false })?.mtimeMs ?? 0;

/** npm writes its own copy of the lock file last. */
function isInstalled() {
  return modifiedAt('node_modules/.package-lock.json') >= modifiedAt('package-lock.json');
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
