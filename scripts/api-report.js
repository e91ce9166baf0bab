// Compares the declarations of every entry point with their report in api/, so that no change to
// the public API goes unseen, and those with the last release's in api/released/, so that the API
// only grows. Usage: node scripts/api-report.js [--update]

const { mkdirSync, readdirSync, readFileSync } = require('node:fs');
const { basename, join } = require('node:path');
const { parseArgs } = require('node:util');
const manifest = require('../package.json');
const { findHeaderBreaks } = require('./header-compatibility');
const { ROOT, runScript } = require('./run');
const { buildTypeScript } = require('./setup');

/**
 * @param {string[]} entryPoints their .d.ts files
 * @param {boolean} update
 * @returns {boolean} whether all reports hold
 */
function checkReports(entryPoints, update) {
  // Only now: a fresh clone had no dependencies when this script began.
  const { CompilerState, Extractor, ExtractorConfig } = require('@microsoft/api-extractor');
  const path = join(ROOT, 'api/api-extractor.json');
  const shared = ExtractorConfig.loadFile(path);
  const configs = entryPoints.map((file) =>
    ExtractorConfig.prepare({
      configObject: {
        ...shared,
        mainEntryPointFilePath: file,
        apiReport: { ...shared.apiReport, enabled: true, reportFileName: basename(file, '.d.ts') },
      },
      configObjectFullPath: path,
      packageJsonFullPath: join(ROOT, 'package.json'),
    }),
  );
  /** @type {import('@microsoft/api-extractor').IExtractorInvokeOptions} */
  const options = {
    compilerState: CompilerState.create(configs[0], { additionalEntryPoints: entryPoints }),
    localBuild: update,
    printApiReportDiff: !update,
    messageCallback(message) {
      message.handled = message.logLevel === 'info' || message.logLevel === 'verbose';
    },
  };
  const results = configs.map((config) => Extractor.invoke(config, options));
  return results.every((result) => result.succeeded);
}

/**
 * Throws if anything that was released is now missing or narrower.
 * @param {string[]} entryPoints their .d.ts files
 */
function checkCompatibility(entryPoints) {
  const { findBreaks } = require('./api-compatibility');
  const current = entryPoints.map((file) => `${basename(file, '.d.ts')}.api.md`);
  const read = (/** @type {string} */ path) => readFileSync(join(ROOT, 'api', path), 'utf8');
  const released = readdirSync(join(ROOT, 'api/released')).filter((name) => name.endsWith('.md'));
  const pairs = released.map((name) => ({
    released: read(`released/${name}`),
    current: current.includes(name) ? read(name) : '',
  }));
  const breaks = findBreaks(pairs).flatMap((found, i) =>
    found.map((text) => `${released[i]}: ${text}`),
  );
  for (const name of findHeaderBreaks(read('released/metal_kv.h'), read('../include/metal_kv.h'))) {
    breaks.push(`metal_kv.h: ${name} has changed`);
  }
  if (breaks.length === 0) return;
  throw new Error(`Programs written against the last release would break:\n${breaks.join('\n')}`);
}

runScript(() => {
  const { update = false } = parseArgs({ options: { update: { type: 'boolean' } } }).values;
  buildTypeScript();
  mkdirSync(join(ROOT, 'build/api'), { recursive: true });
  const entryPoints = Object.values(manifest.exports).flatMap((entry) =>
    typeof entry === 'object' ? join(ROOT, entry.types) : [],
  );
  if (!checkReports(entryPoints, update)) {
    throw new Error('The API report failed. If the change is meant, run: npm run api -- --update');
  }
  checkCompatibility(entryPoints);
  console.log(
    `api/ describes all ${entryPoints.length} entry points, and keeps all of the release.`,
  );
});
