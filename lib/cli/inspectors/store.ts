import { type EntryFile, footprintOf, listEntries } from '../../prefix/stores/directory';
import { withIoErrors } from '../../util/io/errors';
import { formatBytes, formatCount, type Row } from '../format';
import type { Inspector } from './inspector';

/** Reads only the names, sizes and times of the files. An entry is verified when it is used. */
export const inspectStore: Inspector = async ({ path, isDirectory }) => {
  if (!isDirectory) return null;
  const entries = await withIoErrors('read', path, () => listEntries(path));
  if (entries.length === 0) return null;
  const times = entries.map(({ usedAt }) => usedAt).sort((a, b) => a - b);
  const data = {
    kind: 'store',
    files: entries.length,
    byteLength: bytesOf(entries),
    chunks: summaryOf(entries, 'chunk'),
    checkpoints: summaryOf(entries, 'state'),
    leastRecentUse: new Date(times[0]).toISOString(),
    mostRecentUse: new Date(times[times.length - 1]).toISOString(),
  };
  const rows: Row[] = [
    ['Size', `${formatBytes(data.byteLength)} in ${formatCount(data.files, 'file')}`],
    ['Chunks', `${data.chunks.count} (${formatBytes(data.chunks.byteLength)})`],
    ['Checkpoints', `${data.checkpoints.count} (${formatBytes(data.checkpoints.byteLength)})`],
    ['Last used', `from ${data.leastRecentUse} to ${data.mostRecentUse}`],
  ];
  return { title: 'prefix store', rows, data };
};

/** As they count toward the store's limit. */
function bytesOf(entries: readonly EntryFile[]): number {
  return entries.reduce((sum, { bytes }) => sum + footprintOf(bytes), 0);
}

function summaryOf(entries: EntryFile[], kind: string): { count: number; byteLength: number } {
  const parts = entries.filter(({ key }) => key.includes(`-${kind}-`));
  return {
    count: parts.filter(({ key }) => key.endsWith('-0')).length,
    byteLength: bytesOf(parts),
  };
}
