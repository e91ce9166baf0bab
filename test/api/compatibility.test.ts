// `npm run api` compares reports in this way. Here the released one gets one change at a time.

import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { findBreaks } from '../../scripts/api-compatibility';
import { findHeaderBreaks } from '../../scripts/header-compatibility';
import { ROOT } from '../../scripts/run';

const released = readFileSync(join(ROOT, 'api/released/index.api.md'), 'utf8');

/** What must be named, and the change. */
const BREAKS = [
  ['openDevice', 'export function openDevice', 'function openDevice'],
  ['saveCache', 'destination: string | URL', 'destination: string'],
  ['Cache.trim', 'trim(count: number): void;', ''],
  ['Cache.rewind', ' rewind(position: number | readonly number[])', ' rewind(position: number)'],
  ['Cache.snapshot', 'snapshot(start?: number)', 'snapshot(start: number)'],
  ['Cache.restore', 'null, target?: number)', 'null)'],
  ['Cache.fork', 'fork(): this', 'fork(): Cache'],
  ['Cache.offset', 'get offset(): number', 'get offset(): number | null'],
  ['Tensor.read', 'read<T extends HostTarget>(target: T): Promise<T>;', ''],
  ['Snapshot.merge', 'static merge(', 'merge('],
  ['Snapshot as Handle', 'class Snapshot extends Handle', 'class Snapshot'],
  ['new DiskStore', 'constructor(options: DiskStoreOptions);', ''],
  ['StorageType', " | 'q4'", ''],
  ['DeviceOptions.threads', 'threads?: number;', ''],
  ['DeviceOptions', 'threads?: number', 'threads: number'],
  ['DeviceOptions', "backend?: 'auto' | Backend", 'backend?: Backend'],
  ['PrefixStore', 'touch?(', 'touch('],
  ['MemoryUsage.usedBytes', 'usedBytes: number', 'usedBytes?: number'],
  ['Fetched', '    leftPad: number[];', ''],
];

const GAINS = [
  ['a method', 'clear(): void;', 'clear(): void; more(): void;'],
  ['an optional parameter', 'trim(count: number)', 'trim(count: number, row?: number)'],
  ['a wider parameter', 'trim(count: number)', 'trim(count: number | bigint)'],
  ['an option', 'threads?: number;', 'threads?: number | undefined; more?: string;'],
  ['a field of a result', 'usedBytes: number;', 'usedBytes: number; more: number;'],
  ['a dtype', " | 'q4'", " | 'q4' | 'q2'"],
  ['an export', 'abstract class Handle', 'export abstract class Handle'],
];

const changes = [...BREAKS, ...GAINS];
const found = findBreaks(
  changes.map(([, from, to]) => ({ released, current: released.replace(from, to) })),
);
const results = changes.map(([name, from, to], i) => ({ name, from, to, breaks: found[i] }));

test.each(results.slice(0, BREAKS.length))('$name breaks: $from to $to', ({ name, breaks }) => {
  expect(breaks.map((text) => text.split(':')[0])).toContain(name);
});

test.each(results.slice(BREAKS.length))('the API may gain $name', ({ from, breaks }) => {
  expect(released).toContain(from);
  expect(breaks).toEqual([]);
});

test.each([
  ['} metalkv_api;', 'bool (*more)(void); } metalkv_api;', []],
  [/VERSION \d+/, 'VERSION 99', []],
  [/VERSION \d+/, 'VERSION 0', ['METALKV_API_VERSION']],
  ['bool (*begin_work)', 'bool (*more)(void); bool (*begin_work)', ['metalkv_api']],
  ['} metalkv_buffer;', 'int more; } metalkv_buffer;', ['metalkv_buffer']],
  ['TAG_LOWER 0x', 'TAG_LOWER 0x1', ['METALKV_DEVICE_TAG_LOWER']],
])('in the header, %s to %s breaks %j', (from, to, names) => {
  const header = readFileSync(join(ROOT, 'api/released/metal_kv.h'), 'utf8');
  expect(header.replace(from, to)).not.toBe(header);
  expect(findHeaderBreaks(header, header.replace(from, to))).toEqual(names);
});
