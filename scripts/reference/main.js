// Writes docs/reference.md from the JSDoc of the built typings. With --check it only compares.
// Usage: node scripts/reference/main.js [--check]

const { readFileSync, writeFileSync } = require('node:fs');
const { join } = require('node:path');
const { parseArgs } = require('node:util');
const prettier = require('prettier');
const { ROOT, runScript } = require('../run');
const { readEntryPoints } = require('./declarations');
const { pageOf } = require('./page');

const filepath = join(ROOT, 'docs/reference.md');

runScript(async () => {
  const { check } = parseArgs({ options: { check: { type: 'boolean' } } }).values;
  const introduction = readFileSync(join(__dirname, 'introduction.md'), 'utf8');
  const options = { ...(await prettier.resolveConfig(filepath)), filepath };
  const page = await prettier.format(pageOf(introduction, readEntryPoints()), options);
  if (!check) writeFileSync(filepath, page);
  else if (page !== readFileSync(filepath, 'utf8')) {
    throw new Error('docs/reference.md differs from the JSDoc. Run: npm run reference');
  }
});
