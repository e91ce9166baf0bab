// All that the command prints passes through here, since much of it quotes files and arguments.

import { format } from 'node:util';
import { printable } from '../util/printable';

/** A line of results, to stdout. */
export function print(text: string): void {
  process.stdout.write(`${printable(text)}\n`);
}

/** A line to stderr. An error among the parts is shown with its stack. */
export function printError(...parts: unknown[]): void {
  process.stderr.write(`${printable(parts.map((part) => format(part)).join(' '))}\n`);
}
