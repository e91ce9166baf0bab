// Compares the declarations of every entry point with their report in api/, so that no change to
// the public API goes unseen. Usage: node scripts/api-report.js [--update]

const { mkdirSync } = require('node:fs');
const { basename, join } = require('node:path');
const { parseArgs } = require('node:util');
const manifest = require('../package.json');
const { ROOT, runScript } = require('./run');
const { buildTypeScript } = require('./setup');

/**
 * @param {string} declarations the entry point's .d.ts
 * @param {boolean} update
 * @returns {boolean} whether its report holds
 */
function checkReport(declarations, update) {
  // Only now: a fresh clone had no dependencies when this script began.
  const { Extractor, ExtractorConfig } = require('@microsoft/api-extractor');
  const path = join(ROOT, 'api/api-extractor.json');
  const config = ExtractorConfig.loadFile(path);
  const reportFileName = basename(declarations, '.d.ts');
  const prepared = ExtractorConfig.prepare({
    configObject: {
      ...config,
      mainEntryPointFilePath: join(ROOT, declarations),
      apiReport: { ...config.apiReport, enabled: true, reportFileName },
    },
    configObjectFullPath: path,
    packageJsonFullPath: join(ROOT, 'package.json'),
  });
  return Extractor.invoke(prepared, {
    localBuild: update,
    printApiReportDiff: !update,
    messageCallback(message) {
      message.handled = message.logLevel === 'info' || message.logLevel === 'verbose';
    },
  }).succeeded;
}

runScript(() => {
  const { update = false } = parseArgs({ options: { update: { type: 'boolean' } } }).values;
  buildTypeScript();
  mkdirSync(join(ROOT, 'build/api'), { recursive: true });
  const entries = Object.values(manifest.exports).filter((entry) => typeof entry === 'object');
  const results = entries.map(({ types }) => checkReport(types, update));
  if (results.includes(false)) {
    throw new Error('If this change to the API is meant, run: npm run api -- --update');
  }
  console.log(`api/ describes all ${entries.length} entry points.`);
});
