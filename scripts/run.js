// How the scripts run commands, and how they end.

const { spawnSync } = require('node:child_process');
const { basename, join } = require('node:path');

const ROOT = join(__dirname, '..');

/**
 * Runs a command in the package's root, and throws if it fails.
 * @param {string} command
 * @param {string[]} args
 */
function run(command, args) {
  const { status, signal, error } = spawnSync(command, args, { cwd: ROOT, stdio: 'inherit' });
  if (error) throw new Error(`Could not run ${command}: ${error.message}`);
  if (status !== 0)
    throw new Error(`${basename(command)} ended with ${signal ?? `code ${status}`}`);
}

/**
 * The path of a development dependency's command.
 * @param {string} name
 */
function tool(name) {
  return join(ROOT, 'node_modules/.bin', name);
}

/**
 * Runs a script's work. A failure becomes its message and an exit code, with no stack.
 * @param {() => unknown} work
 */
async function runScript(work) {
  try {
    await work();
  } catch (error) {
    console.error(/** @type {Error} */ (error).message);
    process.exitCode = 1;
  }
}

module.exports = { ROOT, run, runScript, tool };
