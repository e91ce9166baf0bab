// Runs the build steps that are out of date, as many at once as there are cores.

const { createHash } = require('node:crypto');
const fs = require('node:fs');
const { availableParallelism } = require('node:os');
const { dirname, resolve } = require('node:path');
const { ROOT } = require('./toolchain');

/**
 * @typedef {object} Step
 * @property {string} output
 * @property {unknown} recipe everything but files that the output depends on
 * @property {string[]} inputs files that it depends on, besides those in `output`.d
 * @property {(path: string) => Promise<unknown>} run writes the output to `path`
 */

let idleCores = availableParallelism();
/** @type {(() => void)[]} */
const waiting = [];

/** @param {() => Promise<unknown>} work */
async function onCore(work) {
  if (idleCores-- <= 0) await new Promise((wake) => waiting.push(() => wake(undefined)));
  try {
    await work();
  } finally {
    idleCores++;
    waiting.shift()?.();
  }
}

/** @param {string} path */
function readIfPresent(path) {
  return fs.existsSync(path) ? fs.readFileSync(path, 'utf8') : '';
}

/** @param {Step} step */
function inputsOf({ output, inputs }) {
  const rule = readIfPresent(`${output}.d`).replace(/\\\n/g, ' ');
  const headers = rule
    .split(/(?<!\\)\s+/)
    .slice(1)
    .filter(Boolean);
  return [...inputs, ...headers.map((path) => resolve(ROOT, path.replace(/\\ /g, ' ')))];
}

/**
 * Runs a step unless its output was made by the same recipe, after its inputs last changed.
 * @param {Step} step
 * @returns {Promise<string>} the output
 */
async function make(step) {
  const stamp = `${step.output}.stamp`;
  const digest = createHash('sha256').update(JSON.stringify(step.recipe)).digest('hex');
  const changed = (/** @type {string} */ path) =>
    fs.statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? Infinity;
  if (readIfPresent(stamp) === digest && fs.existsSync(step.output)) {
    const made = changed(stamp);
    if (inputsOf(step).every((path) => changed(path) <= made)) return step.output;
  }

  await onCore(async () => {
    fs.mkdirSync(dirname(step.output), { recursive: true });
    const started = (Date.now() + 1) / 1000;
    // A process that has the old file loaded, or builds the same one, never sees half of it.
    const partial = `${step.output}.${process.pid}`;
    await step.run(partial);
    fs.renameSync(partial, step.output);
    fs.writeFileSync(stamp, digest);
    fs.utimesSync(stamp, started, started);
  });
  return step.output;
}

module.exports = { make };
