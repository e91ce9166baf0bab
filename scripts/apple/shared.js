// What the checks against Apple's platform share.

const { spawnSync } = require('node:child_process');
const { join } = require('node:path');
const { ROOT } = require('../run');

const WORK = join(ROOT, 'build', 'apple');
const STAND_INS = join(ROOT, 'tools', 'metal-sim', 'include');

/**
 * @param {string} command
 * @param {string[]} args
 * @param {import('node:child_process').SpawnSyncOptions} [options]
 * @returns {string} its standard output
 * @throws an Error with all that it printed
 */
function run(command, args, options = {}) {
  const result = spawnSync(command, args, { maxBuffer: 2 ** 30, ...options, encoding: 'utf8' });
  if (result.status === 0) return result.stdout;
  throw new Error(`${command} failed: ${result.error?.message ?? result.stdout + result.stderr}`);
}

/**
 * `text` with one fault put into it.
 * @param {string} text
 * @param {string} right
 * @param {string} wrong
 */
function seed(text, right, wrong) {
  if (!text.includes(right)) throw new Error(`Cannot seed a fault: there is no "${right}"`);
  return text.replace(right, () => wrong);
}

/**
 * Runs a check, and then shows that it can fail by running it on inputs with known faults.
 * @param {string} title
 * @param {() => string[]} check gives the problems that it finds
 * @param {[expected: RegExp, check: () => string[]][]} faults
 */
function runCheck(title, check, faults) {
  try {
    const problems = check();
    if (problems.length > 0) throw new Error(problems.join('\n'));
    for (const [expected, faulty] of faults) {
      const found = faulty().join('\n');
      if (!expected.test(found))
        throw new Error(`A seeded fault was missed: ${expected}\n${found}`);
    }
    console.log(`ok: ${title} (${faults.length} seeded faults were caught)`);
  } catch (error) {
    console.error(`FAILED: ${title}\n${/** @type {Error} */ (error).message}`);
    process.exitCode = 1;
  }
}

module.exports = { ROOT, STAND_INS, WORK, run, runCheck, seed };
