import { MetalKVError } from '../util/errors';

/** What a layer is in the middle of. `columns` counts those appended so far, or those to commit. */
export type Activity =
  | { kind: 'idle' }
  | { kind: 'prefill'; columns: number }
  | { kind: 'round' }
  | { kind: 'write'; columns: number; within: Activity }
  | { kind: 'restore' };

export type ActivityKind = Activity['kind'];

export const IDLE: Activity = { kind: 'idle' };

/** Those that take any number of appends, between which rows can be read, copied and dropped. */
export const OPEN_ENDED = ['prefill', 'round'] as const;

const NAMES = {
  prefill: 'a padded prefill; call finalizePrefill() first',
  round: 'a speculative round; commit it or roll it back first',
  write: 'a write by the engine; call commitWrite() first',
  restore: 'a restore from a PrefixCache; await it first',
};

/** Throws unless the activity is idleness, or is in `allowed`. */
export function assertAllows(
  { kind }: Activity,
  action: string,
  allowed: readonly ActivityKind[] = [],
): void {
  if (kind === 'idle' || allowed.includes(kind)) return;
  throw new MetalKVError('ERR_STATE', `Cannot ${action} during ${NAMES[kind]}`);
}
