// Brings a checkout up to date, so that `npm start` and `npm test` need nothing before them.

const { existsSync } = require('node:fs');
const { buildNative } = require('./build-native');
const { run, runScript, tool } = require('./run');

function installDependencies() {
  if (existsSync(tool('tsc'))) return;
  console.error('Installing dependencies...');
  const quietly = ['--no-audit', '--no-fund', '--loglevel=error'];
  run('npm', ['ci', '--ignore-scripts', '--include=dev', ...quietly]);
}

function buildTypeScript() {
  installDependencies();
  run(tool('tsc'), ['-p', 'tsconfig.build.json']);
}

function setUp() {
  buildTypeScript();
  buildNative();
}

module.exports = { buildTypeScript, installDependencies, setUp };

if (require.main === module) runScript(setUp);
