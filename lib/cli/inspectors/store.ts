import { listEntries } from '../../prefix/stores/listing';
import { withIoErrors } from '../../util/io/errors';
import { formatBytes, formatCount, type Row } from '../format';
import type { Inspector } from './inspector';

/** Reads only the names, sizes and times of the files. An entry is verified when it is used. */
export const inspectStore: Inspector = async ({ path, isDirectory }) => {
  if (!isDirectory) return null;
  const { earliest, latest, ...totals } = await withIoErrors('read', path, () => addUp(path));
  if (totals.files === 0) return null;
  const data = {
    kind: 'store',
    ...totals,
    leastRecentUse: new Date(earliest).toISOString(),
    mostRecentUse: new Date(latest).toISOString(),
  };
  const rows: Row[] = [
    ['Size', `${formatBytes(data.byteLength)} in ${formatCount(data.files, 'file')}`],
    ['Chunks', `${data.chunks.count} (${formatBytes(data.chunks.byteLength)})`],
    ['Checkpoints', `${data.checkpoints.count} (${formatBytes(data.checkpoints.byteLength)})`],
    ['Last used', `from ${data.leastRecentUse} to ${data.mostRecentUse}`],
  ];
  return { title: 'prefix store', rows, data };
};

/** Sizes are as they count toward the store's limit. */
async function addUp(directory: string) {
  const [chunks, checkpoints] = [0, 1].map(() => ({ count: 0, byteLength: 0 }));
  const sums = { files: 0, byteLength: 0, earliest: Infinity, latest: -Infinity };
  for await (const entries of listEntries(directory)) {
    for (const { key, footprint, usedAt } of entries) {
      sums.files++;
      sums.byteLength += footprint;
      sums.earliest = Math.min(sums.earliest, usedAt);
      sums.latest = Math.max(sums.latest, usedAt);
      const kind = key.includes('-chunk-') ? chunks : key.includes('-state-') ? checkpoints : null;
      if (!kind) continue;
      kind.byteLength += footprint;
      if (key.endsWith('-0')) kind.count++;
    }
  }
  return { ...sums, chunks, checkpoints };
}
