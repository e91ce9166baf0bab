import { MetalKVError } from '../util/errors';
import type { StepLayout } from './step-layout';

/** What a layer is in the middle of. `columns` counts those appended so far, or those to commit. */
export type Activity =
  | { kind: 'idle' }
  | { kind: 'step'; layout: StepLayout; appended: boolean }
  | { kind: 'prefill'; columns: number; hadRows: boolean }
  | { kind: 'round'; hadRows: boolean }
  | { kind: 'write'; columns: number; within: Activity }
  | { kind: 'restore' };

export type ActivityKind = Activity['kind'];

export const IDLE: Activity = { kind: 'idle' };

/** Those that take any number of appends, between which rows can be read, copied and dropped. */
export const OPEN_ENDED = ['prefill', 'round'] as const;

/** Those in which tokens are appended and attended. */
export const FORWARD = [...OPEN_ENDED, 'step'] as const;

const NAMES = {
  step: 'a step; commit it or abort it first',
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

/** Whether it is still open which of the new tokens will be kept, so that no window may move on. */
export function isTentative({ kind }: Activity): boolean {
  return kind === 'step' || kind === 'round';
}

/** Throws unless tokens can be appended. A step takes them once. */
export function assertAppendable(activity: Activity, action = 'append'): void {
  assertAllows(activity, action, FORWARD);
  if (activity.kind !== 'step' || !activity.appended) return;
  throw new MetalKVError('ERR_STATE', `Cannot ${action}: this layer has the step's tokens already`);
}

/** The activity once so many more columns have been appended. */
export function afterColumns(activity: Activity, columns: number): Activity {
  if (activity.kind === 'step') return { kind: 'step', layout: activity.layout, appended: true };
  return activity.kind === 'prefill'
    ? { ...activity, columns: activity.columns + columns }
    : activity;
}
