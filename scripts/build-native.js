// Compiles the addon into build/Release/metal_kv.node with node-gyp, rebuilding only what changed.
// It runs in installed packages too, so it needs nothing but Node, npm and the compiler.

const { spawnSync } = require('node:child_process');
const { createHash } = require('node:crypto');
const fs = require('node:fs');
const { createRequire } = require('node:module');
const { delimiter, dirname, join } = require('node:path');
const { shaderSource } = require('./embed-shaders');
const { nativeSources } = require('./native-sources');
const { ROOT, runScript } = require('./run');

const ADDON = join(ROOT, 'build/Release/metal_kv.node');
const NODE_PREFIX = dirname(dirname(fs.realpathSync(process.execPath)));
const NODE_HEADERS = join(NODE_PREFIX, 'include/node');
const TOOLS =
  process.platform === 'darwin'
    ? "Apple's Command Line Tools (xcode-select --install)"
    : 'a C++20 compiler, make and Python 3 (Debian: apt-get install g++ make python3)';

/** @returns {string[]} the command for node-gyp: the project's own, else npm's, else the PATH's */
function nodeGyp() {
  const users = [
    __filename,
    process.env.npm_config_node_gyp ?? '',
    join(NODE_PREFIX, 'lib/node_modules/npm/package.json'),
    ...(process.env.PATH ?? '').split(delimiter).map((folder) => join(folder, 'npm')),
  ];
  for (const user of users) {
    try {
      const script = createRequire(fs.realpathSync(user)).resolve('node-gyp/bin/node-gyp.js');
      return [process.execPath, script];
    } catch {
      // That one is not there, or has no node-gyp.
    }
  }
  return ['node-gyp'];
}

/** @param {string[]} args */
function runNodeGyp(...args) {
  const [command, ...script] = nodeGyp();
  const { status, error } = spawnSync(command, [...script, ...args, '--loglevel=error'], {
    cwd: ROOT,
    // Standard output only lists the files. Diagnostics come on standard error.
    stdio: ['ignore', 'ignore', 'inherit'],
    // binding.gyp runs `node`, which an editor or a service may not have on its PATH.
    env: { ...process.env, PATH: process.env.PATH + delimiter + dirname(process.execPath) },
  });
  if (error) throw new Error(`Could not run node-gyp, which comes with npm: ${error.message}`);
  if (status !== 0) throw new Error(`Could not compile the addon. That needs ${TOOLS}.`);
}

/**
 * The headers beside the running Node spare a download. They are copied, because node-gyp cannot
 * take a path with a space, such as fnm's under "Application Support".
 * @returns {string[]} the option that names them
 */
function localHeaders() {
  if (!fs.existsSync(join(NODE_HEADERS, 'node_api.h'))) return [];
  const folder = join(ROOT, 'build/node/include/node');
  fs.mkdirSync(folder, { recursive: true });
  for (const file of fs.readdirSync(NODE_HEADERS)) {
    if (!/_api.*\.h$|^node_version\.h$|\.gypi$/.test(file)) continue;
    // Not copyFile: that would keep the read-only mode of some package managers' files.
    fs.writeFileSync(join(folder, file), fs.readFileSync(join(NODE_HEADERS, file)));
  }
  return ['--nodedir=build/node'];
}

/** A digest of everything that `node-gyp configure` reads. */
function configuration() {
  const inputs = [
    [ROOT, NODE_PREFIX, process.version, process.arch],
    fs.readFileSync(join(ROOT, 'binding.gyp'), 'utf8'),
    nativeSources('common'),
    process.platform === 'darwin' && [nativeSources('metal'), shaderSource()],
  ];
  return createHash('sha256').update(JSON.stringify(inputs)).digest('hex');
}

/** @returns {string} the addon's path */
function buildNative() {
  const stamp = join(ROOT, 'build/configured');
  const digest = configuration();
  const isConfigured = fs.existsSync(stamp) && fs.readFileSync(stamp, 'utf8') === digest;
  if (!isConfigured || !fs.existsSync(ADDON)) {
    console.error('Compiling the metal-kv addon...');
    runNodeGyp('configure', ...localHeaders());
    fs.writeFileSync(stamp, digest);
  }
  runNodeGyp('build', '--jobs=max');
  return ADDON;
}

module.exports = { buildNative };

if (require.main === module) runScript(buildNative);
