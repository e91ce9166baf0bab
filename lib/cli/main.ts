#!/usr/bin/env node
// The `metal-kv` command. Results go to stdout; progress and errors go to stderr.

import { hasCode, MetalKVError } from '../util/errors';
import { type Command, EXIT, helpFor, parseInvocation, UsageError } from './command';
import { formatRows } from './format';
import { print, printError } from './terminal';
import { version } from './version';

interface Entry {
  summary: string;
  /** Loaded on demand, so that a command that needs no addon works without one. */
  load(): { command: Command };
}

/* eslint-disable @typescript-eslint/no-require-imports */
const COMMANDS: Record<string, Entry> = {
  doctor: {
    summary: 'Check this machine, its device and every kernel',
    load: () => require('./commands/doctor') as typeof import('./commands/doctor'),
  },
  plan: {
    summary: "Show the memory that a model's cache needs",
    load: () => require('./commands/plan') as typeof import('./commands/plan'),
  },
  build: {
    summary: 'Compile the addon, where install scripts were skipped',
    load: () => require('./commands/build') as typeof import('./commands/build'),
  },
  convert: {
    summary: 'Move a cache between llama.cpp, mlx-lm and metal-kv',
    load: () => require('./commands/convert') as typeof import('./commands/convert'),
  },
  inspect: {
    summary: 'Describe what a file holds',
    load: () => require('./commands/inspect') as typeof import('./commands/inspect'),
  },
  share: {
    summary: 'Store a llama.cpp state as a delta against its prefix',
    load: () => require('./commands/share') as typeof import('./commands/share'),
  },
  unshare: {
    summary: 'Turn a delta back into the llama.cpp state',
    load: () => require('./commands/unshare') as typeof import('./commands/unshare'),
  },
};
/* eslint-enable @typescript-eslint/no-require-imports */

const STOP_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP'] as const;

function overview(): string {
  const commands = formatRows(Object.entries(COMMANDS).map(([name, c]) => [name, c.summary]));
  const options = formatRows([
    ['-h, --help', 'Show this help, or after a command, its own'],
    ['-v, --version', 'Show the version'],
  ]);
  return [
    'Usage: metal-kv COMMAND [options]',
    `Commands:\n${commands}`,
    `Options:\n${options}`,
    'Exit codes: 0 done, 1 failed, 2 wrong usage, 3 nothing to do.',
  ].join('\n\n');
}

function succeed(text: string): number {
  print(text);
  return EXIT.ok;
}

/** Lets `work` clean up after a signal, and then dies of it, so that a calling shell stops too. */
async function deferringSignals(work: (signal: AbortSignal) => Promise<number>): Promise<number> {
  const controller = new AbortController();
  const stop = (name: NodeJS.Signals) => controller.abort(name);
  // Only once: a second signal ends the process at once.
  for (const name of STOP_SIGNALS) process.once(name, stop);
  try {
    return await work(controller.signal);
  } finally {
    for (const name of STOP_SIGNALS) process.off(name, stop);
    if (controller.signal.aborted) process.kill(process.pid, controller.signal.reason as string);
  }
}

async function dispatch([name, ...args]: string[]): Promise<number> {
  if (name === undefined) {
    printError(overview());
    return EXIT.usage;
  }
  if (name === 'help' && args.length > 0) return dispatch([args[0], '--help']);
  if (['help', '--help', '-h'].includes(name)) return succeed(overview());
  if (['--version', '-v'].includes(name)) return succeed(version());
  if (!Object.hasOwn(COMMANDS, name)) {
    throw new UsageError(`Unknown ${name.startsWith('-') ? 'option' : 'command'} '${name}'`);
  }

  const { command } = COMMANDS[name].load();
  const invocation = parseInvocation(command, args);
  if (!invocation) return succeed(helpFor(name, command));
  const run = async (signal: AbortSignal) => command.run({ ...invocation, signal });
  return command.interruptible ? deferringSignals(run) : run(new AbortController().signal);
}

async function main(args: string[]): Promise<number> {
  try {
    return await dispatch(args);
  } catch (error) {
    if (error instanceof UsageError) {
      const topic = Object.hasOwn(COMMANDS, args[0]) ? `${args[0]} ` : '';
      printError(`metal-kv: ${error.message}\nSee 'metal-kv ${topic}--help'.`);
      return EXIT.usage;
    }
    // Anything but our own error is a bug, and its stack is worth having.
    printError('metal-kv:', error instanceof MetalKVError ? error.message : error);
    return EXIT.failed;
  }
}

process.stdout.on('error', (error: Error) => {
  if (hasCode(error, 'EPIPE')) return; // The reader has seen enough, as `head` does.
  printError(`metal-kv: Cannot write to standard output: ${error.message}`);
  process.exit(EXIT.failed);
});

void main(process.argv.slice(2)).then((code) => {
  process.exitCode = code;
});
