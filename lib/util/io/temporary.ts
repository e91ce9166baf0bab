// A temporary file's name says who writes it, so that others can tell when it was abandoned.

import { createHash, randomBytes } from 'node:crypto';
import { readlinkSync } from 'node:fs';
import { lstat, readdir, unlink } from 'node:fs/promises';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { hasCode } from '../errors';

const NAME = /^\.metal-kv-([0-9a-f]{8})-([1-9]\d{0,8})-[0-9a-f]{12}\.tmp$/;

/** A writer that cannot be shown to be dead is given up on after this long without a write. */
const ABANDONED_AFTER_MS = 24 * 60 * 60 * 1000;

let cachedScope: string | undefined;

/** Names the processes whose ids mean the same as ours: one host and, on Linux, one container. */
function processScope(): string {
  cachedScope ??= createHash('sha256')
    .update(`${hostname()} ${pidNamespace()}`)
    .digest('hex')
    .slice(0, 8);
  return cachedScope;
}

function pidNamespace(): string {
  try {
    return readlinkSync('/proc/self/ns/pid');
  } catch {
    return '';
  }
}

function isRunning(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch (error) {
    return !hasCode(error, 'ESRCH');
  }
}

/** A file name that no other call, thread or process will choose. */
export function temporaryName(): string {
  return `.metal-kv-${processScope()}-${process.pid}-${randomBytes(6).toString('hex')}.tmp`;
}

async function isAbandoned(path: string, scope: string, pid: number): Promise<boolean> {
  if (scope === processScope() && !isRunning(pid)) return true;
  return Date.now() - (await lstat(path)).mtimeMs > ABANDONED_AFTER_MS;
}

/** Removes the temporary files that killed processes left in `directory`. Never throws. */
export async function sweepTemporaryFiles(directory: string): Promise<void> {
  for (const name of await readdir(directory).catch(() => [])) {
    const owner = NAME.exec(name);
    if (!owner) continue;
    const path = join(directory, name);
    try {
      if (await isAbandoned(path, owner[1], Number(owner[2]))) await unlink(path);
    } catch {
      // Its writer or another sweeper came first, or it is not ours to remove.
    }
  }
}
