// Compiles the addon into build/Release/metal_kv.node with node-gyp, rebuilding only what changed.

const { spawnSync } = require('node:child_process');
const { existsSync, readFileSync, realpathSync, writeFileSync } = require('node:fs');
const { dirname, join } = require('node:path');
const { nativeSources } = require('./native-sources');

const ROOT = join(__dirname, '..');
const NODE_PREFIX = dirname(dirname(realpathSync(process.execPath)));

/** @returns {string[]} the command for node-gyp: the project's own, else npm's, else the PATH's */
function nodeGyp() {
  const script = 'node_modules/node-gyp/bin/node-gyp.js';
  const found = [
    join(ROOT, script),
    process.env.npm_config_node_gyp,
    join(NODE_PREFIX, 'lib/node_modules/npm', script),
  ].find((path) => path?.endsWith('.js') && existsSync(path));
  return found ? [process.execPath, found] : ['node-gyp'];
}

/** @param {string[]} args */
function runNodeGyp(...args) {
  const [command, ...script] = nodeGyp();
  const { status, error } = spawnSync(command, [...script, ...args, '--loglevel=error'], {
    cwd: ROOT,
    stdio: ['ignore', 2, 2],
    env: { ...process.env, MAKEFLAGS: '--silent' },
  });
  if (status === 0) return;
  const tools =
    process.platform === 'darwin'
      ? "Apple's Command Line Tools (xcode-select --install)"
      : 'a C++20 compiler, make and Python 3';
  throw new Error(
    `node-gyp ${args[0]} failed${error ? ` (${error.message})` : ''}. It needs ${tools}.`,
  );
}

function buildNative() {
  // The headers beside the running Node spare a download.
  const hasHeaders = existsSync(join(NODE_PREFIX, 'include/node/node_api.h'));
  const headers = hasHeaders ? [`--nodedir=${NODE_PREFIX}`] : [];

  const stampFile = join(ROOT, 'build/gyp-inputs.json');
  const gyp = readFileSync(join(ROOT, 'binding.gyp'), 'utf8');
  const sources = [nativeSources('common'), nativeSources('metal')];
  const stamp = JSON.stringify([ROOT, process.arch, headers, gyp, sources]);
  if (!existsSync(stampFile) || readFileSync(stampFile, 'utf8') !== stamp) {
    runNodeGyp('configure', ...headers);
    writeFileSync(stampFile, stamp);
  }
  runNodeGyp('build', '--jobs=max');
}

module.exports = { buildNative };

if (require.main === module) buildNative();
