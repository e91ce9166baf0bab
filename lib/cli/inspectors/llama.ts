import { inspectStateFile } from '../../formats/llama/files';
import type { DeltaInfo, PlaneInfo, StateInfo, StreamInfo } from '../../formats/llama/inspect';
import { isDelta } from '../../formats/llama/memory';
import type { StateHeader } from '../../formats/llama/state';
import { MetalKVError } from '../../util/errors';
import { formatBytes, formatCount, formatPercent, type Row } from '../format';
import { cellExtBytesOf } from '../llama-options';
import type { Inspector } from './inspector';

/** Claims every file, because a state need not have a header. */
export const inspectLlama: Inspector = async ({ path, isDirectory, start }, options) => {
  if (isDirectory) return null;
  const data = await inspectStateFile(path, { cellExtBytes: cellExtBytesOf(options) });
  switch (data.kind) {
    case 'state':
      return { title: 'llama.cpp sequence state', rows: stateRows(data), data };
    case 'delta':
      return { title: 'delta of a llama.cpp sequence state', rows: deltaRows(data), data };
    case 'unreadable': {
      const others = isDelta(start) ? '' : '. Nor is it a cache of metal-kv or mlx-lm';
      throw new MetalKVError('ERR_CORRUPT', `${path}: ${data.reason}${others}`);
    }
  }
};

function stateRows(state: StateInfo): Row[] {
  const rows: Row[] = [
    ['Size', `${formatBytes(state.byteLength)} (keys and values: ${formatBytes(state.kvBytes)})`],
    ['Header', describeHeader(state.header)],
  ];
  if (state.cellExtBytes > 0) rows.push(['M-RoPE', `${formatBytes(state.cellExtBytes)} a cell`]);
  for (const [cacheIndex, { streams, compressed }] of state.caches.entries()) {
    for (const [index, stream] of streams.entries()) {
      const name = `${compressed ? 'Compressed cache' : 'Cache'} ${cacheIndex}`;
      const label = `${name}${streams.length > 1 ? `, stream ${index}` : ''}`;
      rows.push(...streamRows(label, stream));
    }
  }
  if (state.tailBytes > 0) rows.push(['Tail', `${formatBytes(state.tailBytes)}, never shared`]);
  const { checkpoints = [], draftBytes = 0 } = state.appendix ?? {};
  for (const { tokens, byteLength } of checkpoints) {
    rows.push(['Checkpoint', `at ${formatCount(tokens, 'token')}, ${formatBytes(byteLength)}`]);
  }
  if (draftBytes > 0) rows.push(['Draft', formatBytes(draftBytes)]);
  return rows;
}

function describeHeader(header: StateHeader): string {
  if (header.kind === 'none') return 'none';
  if (header.kind === 'memory') return `in-memory, sequence ${header.sequenceId}`;
  const tokens = header.tokens === null ? 'packed tokens' : formatCount(header.tokens, 'token');
  return `file, version ${header.version}, ${tokens}`;
}

function streamRows(label: string, stream: StreamInfo): Row[] {
  if (stream.cells === 0) return [[label, 'empty']];
  const { start, end } = stream.positions;
  const repeats = stream.repeatsPositions ? ', some repeated (it cannot be a parent)' : '';
  const transposed = stream.transposedValues && stream.values.length > 0 ? ', transposed' : '';
  const rotated = (size?: number) => (size ? `, rotated in blocks of ${size}` : '');
  return [
    [label, `${formatCount(stream.cells, 'cell')} at positions ${start} to ${end - 1}${repeats}`],
    ['  Keys', describePlanes(stream.keys) + rotated(stream.rotation?.keys)],
    ['  Values', describePlanes(stream.values) + rotated(stream.rotation?.values) + transposed],
  ];
}

function describePlanes(planes: PlaneInfo[]): string {
  const layersByShape = new Map<string, number>();
  for (const { type, rowBytes } of planes) {
    const shape = `${type}, ${formatCount(rowBytes, 'byte')} a row`;
    layersByShape.set(shape, (layersByShape.get(shape) ?? 0) + 1);
  }
  const groups = [...layersByShape].map(([shape, n]) => `${formatCount(n, 'layer')} of ${shape}`);
  return groups.join('; ') || 'none';
}

function deltaRows(delta: DeltaInfo): Row[] {
  const share = formatPercent(delta.byteLength / delta.stateBytes);
  return [
    ['Size', `${formatBytes(delta.byteLength)} (${share} of the state)`],
    ['Format', `version ${delta.version}, checksums correct`],
    ['State', formatBytes(delta.stateBytes)],
    ['Shared', `${formatBytes(delta.sharedBytes)} of keys and values`],
    ['Parent', `id ${delta.parentId}, ${formatCount(delta.parentBytes, 'byte')}`],
  ];
}
