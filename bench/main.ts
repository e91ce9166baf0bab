// `npm run bench`: runs suites, each in a process of its own, and reports their rows.

import { fork } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { parseArgs } from 'node:util';

import { alignColumns, cellsOf, HEADINGS } from './format';
import type { Row } from './harness';
import type { Message } from './worker';

/** In the order in which they run. Each is the `suite` that the module of its name exports. */
const SUITES = [
  'decode',
  'shapes',
  'compute',
  'threads',
  'context',
  'copy',
  'append',
  'batch',
  'prefix',
  'llama',
];

const USAGE = `Usage: npm run bench -- [options] [suite...]

Suites (default: all): ${SUITES.join(', ')}

  --json   print the results as JSON (with npm, add --silent before the --)
  --help   print this`;

export interface SuiteResult {
  name: string;
  title: string;
  setting: string;
  rows: Row[];
  failed: boolean;
}

async function runSuite(name: string): Promise<SuiteResult> {
  const result: SuiteResult = { name, title: name, setting: '', rows: [], failed: false };
  const worker = fork(join(__dirname, 'worker.ts'), [name], {
    execArgv: [...process.execArgv, '--expose-gc'],
    stdio: ['ignore', 2, 2, 'ipc'],
  });
  worker.on('message', (message: Message) => {
    if ('row' in message) result.rows.push(message.row);
    else Object.assign(result, message);
  });
  const [status] = await once(worker, 'close');
  return { ...result, failed: status !== 0 };
}

async function main(): Promise<void> {
  const { values: options, positionals } = parseArgs({
    allowPositionals: true,
    options: { json: { type: 'boolean' }, help: { type: 'boolean' } },
  });
  if (options.help) return console.log(USAGE);
  const unknown = positionals.find((name) => !SUITES.includes(name));
  if (unknown) throw new Error(`There is no suite "${unknown}".\n\n${USAGE}`);

  const results: SuiteResult[] = [];
  for (const name of positionals.length > 0 ? positionals : SUITES) {
    const result = await runSuite(name);
    results.push(result);
    if (result.failed) process.exitCode = 1;
    if (options.json) continue;
    console.log(`\n${result.title} (${name})${result.failed ? ': FAILED' : ''}`);
    console.log(alignColumns([HEADINGS, ...result.rows.map(cellsOf)]));
  }
  if (options.json) console.log(JSON.stringify({ suites: results }, null, 2));
}

main().catch((error: Error) => {
  console.error(error.message);
  process.exitCode = 1;
});
