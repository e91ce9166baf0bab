// `npm run bench`: runs suites, each in a process of its own, and reports their rows.

import { fork } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { parseArgs } from 'node:util';

import type { SuiteResult } from './harness';
import { checkSameMachine, writeDocs } from './report/docs';
import { formatTable } from './report/format';
import { describeMachine, formatMachine, loadWarning } from './report/machine';
import { installPeers } from './support/peers';
import type { Message } from './worker';

/** In the order in which they run. Each is the `suite` that the module of its name exports. */
const SUITES = [
  'decode',
  'shapes',
  'compute',
  'threads',
  'context',
  'copy',
  'discard',
  'append',
  'batch',
  'steps',
  'prefix',
  'pressure',
  'stores',
  'files',
  'first-token',
  'serve',
  'llama',
  'node-llama-cpp',
];

const USAGE = `Usage: npm run bench -- [options] [suite...]

Suites (default: all): ${SUITES.join(' ')}

  --install-peers  install ggml, ONNX Runtime and mlx-lm under build/, and stop
  --json           print the results as JSON (use npm run --silent)
  --write-docs     put the results into docs/performance.md
  --help           print this

METAL_KV_BENCH_PYTHON names a Python that already has the peers' packages.`;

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
  return { ...result, failed: status !== 0, warning: loadWarning() };
}

function summarize(results: SuiteResult[]): string {
  const rows = results.flatMap((result) => result.rows);
  const verdicts = rows.flatMap((row) => (row.kind === 'skipped' ? [] : (row.met ?? [])));
  const skipped = rows.filter((row) => row.kind === 'skipped').length;
  const failed = results.filter((result) => result.failed).map((result) => result.name);
  return [
    `${verdicts.filter(Boolean).length} of ${verdicts.length} targets met.`,
    ...(skipped > 0 ? [`Rows not measured: ${skipped}.`] : []),
    ...(failed.length > 0 ? [`Suites that failed: ${failed.join(', ')}.`] : []),
  ].join(' ');
}

async function main(): Promise<void> {
  const flag = { type: 'boolean' } as const;
  const { values: options, positionals } = parseArgs({
    allowPositionals: true,
    options: { 'install-peers': flag, json: flag, 'write-docs': flag, help: flag },
  });
  if (options.help) return console.log(USAGE);
  if (options['install-peers']) return installPeers();
  const unknown = positionals.find((name) => !SUITES.includes(name));
  if (unknown) throw new Error(`There is no suite "${unknown}".\n\n${USAGE}`);
  const names = SUITES.filter((name) => positionals.length === 0 || positionals.includes(name));

  const machine = describeMachine();
  if (options['write-docs'] && names.length < SUITES.length) checkSameMachine(machine);
  // With --json, the tables show the progress on stderr.
  const print = options.json ? console.error : console.log;
  print(formatMachine(machine));
  const results: SuiteResult[] = [];
  for (const name of names) {
    const result = await runSuite(name);
    results.push(result);
    print(`\n${result.title} (${name})\n${formatTable(result.rows)}`);
    if (result.warning) print(result.warning);
    if (result.failed) process.exitCode = 1;
  }
  print(`\n${summarize(results)}`);
  if (options.json) console.log(JSON.stringify({ machine, suites: results }, null, 2));
  if (options['write-docs']) writeDocs(machine, results, SUITES);
}

main().catch((error: Error) => {
  console.error(error.message);
  process.exitCode = 1;
});
