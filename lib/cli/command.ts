// What a command is, and how its arguments are read.

import { parseArgs } from 'node:util';
import { messageOf } from '../util/errors';
import { formatRows, type Row } from './format';

export const EXIT = { ok: 0, failed: 1, usage: 2, nothingToDo: 3 } as const;

export interface Option {
  /** The name of its value in the help. A flag has none. */
  value?: string;
  short?: string;
  required?: boolean;
  help: string;
}

export interface Invocation {
  /** As many as the command names. */
  operands: string[];
  options: Partial<Record<string, string | true>>;
  /** Aborted by SIGINT, SIGTERM and SIGHUP, for a command that is `interruptible`. */
  signal: AbortSignal;
}

export interface Command {
  /** The help's text, wrapped to 80 columns. */
  description: string;
  operands: string[];
  options: Record<string, Option>;
  /** Whether it has to clean up, and so watches `signal`. Otherwise a signal ends it at once. */
  interruptible?: boolean;
  /** Gives the exit code. */
  run(invocation: Invocation): number | Promise<number>;
}

/** The command line is wrong, whatever the files hold. */
export class UsageError extends Error {}

const HELP: Option = { short: 'h', help: 'Show this help' };

/** The command's arguments, or `null` if they ask for its help. */
export function parseInvocation(
  command: Command,
  args: string[],
): Omit<Invocation, 'signal'> | null {
  const { values, positionals } = parseStrictly(args, { ...command.options, help: HELP });
  if (values.help) return null;

  const missing = command.operands.slice(positionals.length);
  for (const [name, option] of Object.entries(command.options)) {
    if (option.required && !values[name]) missing.push(shortUsage(name, option));
  }
  if (missing.length > 0) throw new UsageError(`Missing ${missing.join(', ')}`);
  if (positionals.length > command.operands.length) {
    throw new UsageError(`Unexpected argument '${positionals[command.operands.length]}'`);
  }
  return { operands: positionals, options: values as Invocation['options'] };
}

function parseStrictly(args: string[], known: Record<string, Option>) {
  const options: Record<string, { type: 'string' | 'boolean'; short?: string }> = {};
  for (const [name, { value, short }] of Object.entries(known)) {
    options[name] = { type: value ? 'string' : 'boolean', ...(short && { short }) };
  }
  try {
    return parseArgs({ args, options, allowPositionals: true });
  } catch (error) {
    // Node's first sentence names the fault. The rest is about operands that begin with a dash.
    throw new UsageError(messageOf(error).split(/\.\s/)[0]);
  }
}

function shortUsage(name: string, { short, value }: Option): string {
  return `${short ? `-${short}` : `--${name}`} ${value}`;
}

export function helpFor(name: string, command: Command): string {
  const options = Object.entries({ ...command.options, help: HELP });
  const required = options.filter(([, option]) => option.required);
  const usage = [name, ...command.operands, ...required.map((entry) => shortUsage(...entry))];
  const rows = options.map(([long, { short, value, help }]): Row => {
    return [`${short ? `-${short},` : '   '} --${long} ${value ?? ''}`.trimEnd(), help];
  });
  return [
    `Usage: metal-kv ${usage.join(' ')} [options]`,
    command.description,
    `Options:\n${formatRows(rows)}`,
  ].join('\n\n');
}
