// How much of the machine this process may use. A container can get less than the machine has.

import { readFileSync } from 'node:fs';
import { availableParallelism, totalmem } from 'node:os';
import { join } from 'node:path';

/** The machine's memory in bytes, or the container's limit if that is lower. */
export function usableMemory(): number {
  return Math.min(totalmem(), process.constrainedMemory() || Infinity);
}

/**
 * The number of threads that can all be busy. Linux pauses a process that has used up its CPU quota,
 * and Node 20 does not count that. Tests give a folder of their own as `root`.
 */
export function usableCores(root = '/'): number {
  const quotas = controlGroups(root).map(quotaOf);
  return Math.max(1, Math.floor(Math.min(availableParallelism(), ...quotas)));
}

/** A missing file, as on macOS or where no limit can be set, reads as empty. */
function read(...path: string[]): string {
  try {
    return readFileSync(join(...path), 'utf8');
  } catch {
    return '';
  }
}

/** The folders of the process's control group and of all above it, since each can set a quota. */
function controlGroups(root: string): string[] {
  return read(root, 'proc/self/cgroup')
    .split('\n')
    .flatMap((line) => {
      // Version 1 of control groups has a line for each controller. Version 2 has one, with none.
      const [, controllers, path] = /^\d+:(|(?:\w+,)*cpu(?:,\w+)*):(\/.*)$/.exec(line) ?? [];
      if (path === undefined) return [];
      const top = join(root, 'sys/fs/cgroup', controllers && 'cpu');
      return path.split('/').map((_, last, names) => join(top, ...names.slice(0, last + 1)));
    });
}

/** In cores. Without a limit, the quota is `max` in version 2 and -1 in version 1. */
function quotaOf(group: string): number {
  const both = read(group, 'cpu.max');
  const [quota, period] = both
    ? both.split(' ')
    : [read(group, 'cpu.cfs_quota_us'), read(group, 'cpu.cfs_period_us')];
  const cores = Number(quota) / Number(period);
  return cores > 0 ? cores : Infinity;
}
