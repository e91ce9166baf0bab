// Brings a checkout up to date, so that `npm start` and `npm test` need nothing before them.

const { spawnSync } = require('node:child_process');
const { existsSync } = require('node:fs');
const { join } = require('node:path');
const { buildNative } = require('./build-native');

const ROOT = join(__dirname, '..');

/**
 * Runs a command in the checkout, and exits with its status if it fails.
 * @param {string} command
 * @param {string[]} args
 */
function run(command, args) {
  const { status, error } = spawnSync(command, args, { cwd: ROOT, stdio: 'inherit' });
  if (error) throw error;
  if (status !== 0) process.exit(status ?? 1);
}

function setUp() {
  const tsc = join(ROOT, 'node_modules/typescript/bin/tsc');
  if (!existsSync(tsc)) run('npm', ['ci', '--ignore-scripts', '--include=dev']);
  const incremental = ['--incremental', '--tsBuildInfoFile', 'dist/.tsbuildinfo'];
  run(process.execPath, [tsc, '-p', 'tsconfig.build.json', ...incremental]);
  buildNative();
}

module.exports = { run, setUp };

if (require.main === module) setUp();
