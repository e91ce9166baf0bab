// The package's install script: uses the bundled prebuild if it loads here, and else compiles.

const { spawnSync } = require('node:child_process');
const { existsSync } = require('node:fs');
const { join } = require('node:path');
const { buildNative } = require('./build-native');
const { ROOT, runScript } = require('./run');

/** Asks a process of its own, since a library that was built for another system may crash it. */
function prebuildLoads() {
  const path = join(ROOT, 'prebuilds', `${process.platform}-${process.arch}`, 'metal_kv.node');
  return spawnSync(process.execPath, ['-e', 'require(process.argv[1])', path]).status === 0;
}

/** For a git URL, npm first installs a clone only to pack it. What that compiled would be lost. */
function isCloneToPack() {
  return Boolean(process.env._PACOTE_NO_PREPARE_) && existsSync(join(ROOT, 'lib'));
}

runScript(() => {
  if (!isCloneToPack() && !prebuildLoads()) buildNative();
});
