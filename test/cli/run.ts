import { spawnSync } from 'node:child_process';

/** The arguments that make Node run the command from its source. */
export const COMMAND = ['-r', require.resolve('tsx/cjs'), require.resolve('../../lib/cli/main')];

/** Runs `metal-kv` to its end. */
export function metalKv(args: string[], options = {}) {
  const { status, stdout, stderr } = spawnSync(process.execPath, [...COMMAND, ...args], {
    encoding: 'utf8',
    ...options,
  });
  return { status, stdout, stderr };
}
