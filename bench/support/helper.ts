import { type ChildProcessByStdio, spawn } from 'node:child_process';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import type { Readable, Writable } from 'node:stream';

export const ROOT = join(__dirname, '..', '..');
/** Where the benchmark keeps what it compiles and installs. */
export const BUILD = join(ROOT, 'build', 'bench');

/** A process that answers each line with a line of JSON, and sleeps in between. */
export class Helper {
  readonly #child: ChildProcessByStdio<Writable, Readable, null>;
  readonly #replies: AsyncIterator<string>;

  constructor(command: string, args: string[] = [], env: NodeJS.ProcessEnv = {}) {
    this.#child = spawn(command, args, {
      env: { ...process.env, ...env },
      stdio: ['pipe', 'pipe', 'inherit'],
    });
    // If it has died, `ask` says so.
    this.#child.stdin.on('error', () => {});
    this.#replies = createInterface(this.#child.stdout)[Symbol.asyncIterator]();
  }

  async ask<Reply>(line: string): Promise<Reply> {
    this.#child.stdin.write(`${line}\n`);
    const { done, value } = await this.#replies.next();
    if (done) throw new Error(`${this.#child.spawnargs.join(' ')} ended without answering ${line}`);
    return JSON.parse(value) as Reply;
  }

  [Symbol.dispose](): void {
    this.#child.stdin.end();
  }
}
