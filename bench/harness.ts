// What every suite is made of: contenders that are sampled in turn, and rows of results.

/** Seconds, bytes, three rates, and a plain factor. */
export type Unit = 's' | 'B' | 'B/s' | 'flop/s' | 'token/s' | '×';

/** What one of our figures is set beside: a peer, a limit of the machine, or another of ours. */
export interface Reference {
  name: string;
  /** The fastest of a peer's settings, which is the one that was measured. */
  setting?: string;
  value: number;
}

export interface Comparison {
  work: string;
  unit: Unit;
  ours: number;
  reference: Reference;
  /** The bound on the row's ratio. A row without one is for information. */
  target?: number;
}

export interface MeasuredRow extends Comparison {
  /** A speed's ratio should be at least its target, and a cost's at most. */
  kind: 'speed' | 'cost';
  ratio: number;
  met?: boolean;
}

export interface SkippedRow {
  kind: 'skipped';
  work: string;
  reason: string;
}

export type Row = MeasuredRow | SkippedRow;

/** A suite runs in a process of its own, in which `gc()` is exposed. */
export interface Suite {
  title: string;
  /** The sizes and settings that its rows share, in a sentence or two of Markdown. */
  setting: string;
  run(): Promise<Row[]> | AsyncIterable<Row>;
}

/** What a run of a suite found. One that failed has the rows from before the failure. */
export interface SuiteResult extends Omit<Suite, 'run'> {
  name: string;
  rows: Row[];
  failed: boolean;
  /** Says why the figures cannot be trusted, if they cannot. */
  warning?: string;
}

/** How many times as fast as the reference we are, from two times or three rates. */
export function speedRow(comparison: Comparison): MeasuredRow {
  const { unit, ours, reference, target } = comparison;
  const ratio = unit === 's' ? reference.value / ours : ours / reference.value;
  const met = target === undefined ? undefined : ratio >= target;
  return { kind: 'speed', ...comparison, ratio, met };
}

/** How many times the reference's time or memory we take. */
export function costRow(comparison: Comparison): MeasuredRow {
  const { ours, reference, target } = comparison;
  const ratio = ours / reference.value;
  const met = target === undefined ? undefined : ratio <= target;
  return { kind: 'cost', ...comparison, ratio, met };
}

/** Stands for a row that could not be measured, such as one whose peer is not installed. */
export function skippedRow(work: string, reason: string): SkippedRow {
  return { kind: 'skipped', work, reason };
}

/** Does its work once and gives the seconds that count, so it may set up and tidy up untimed. */
export type Contender = () => number | Promise<number>;

/** The seconds that `work` takes, with the promise that it returns, if any. */
export async function seconds(work: () => unknown): Promise<number> {
  const start = performance.now();
  const result = work();
  if (result instanceof Promise) await result;
  return (performance.now() - start) / 1000;
}

/** A contender all of whose work counts. */
export function timed(work: () => unknown): Contender {
  return () => seconds(work);
}

export interface Sampling {
  rounds?: number;
  /** Rounds before those, which do not count. */
  warmUp?: number;
}

/**
 * The median seconds of each contender. They take turns, and each round starts with another, so
 * that a change in the machine's load or clock falls on all alike.
 */
export async function sample<Name extends string>(
  contenders: Record<Name, Contender>,
  { rounds = 9, warmUp = 1 }: Sampling = {},
): Promise<Record<Name, number>> {
  const names = Object.keys(contenders) as Name[];
  const samples = names.map((): number[] => []);
  for (let round = 0; round < warmUp + rounds; round++) {
    for (let turn = 0; turn < names.length; turn++) {
      const index = (round + turn) % names.length;
      const time = await contenders[names[index]]();
      if (round >= warmUp) samples[index].push(time);
    }
  }
  const medians = names.map((name, index) => [name, median(samples[index])]);
  return Object.fromEntries(medians) as Record<Name, number>;
}

export function median(values: readonly number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  const middle = (sorted.length - 1) / 2;
  return (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2;
}
