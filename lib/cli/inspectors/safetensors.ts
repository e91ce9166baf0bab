// Files of saveCache and of mlx-lm.

import { inspect } from 'node:util';
import { isCacheFile } from '../../formats/cache-file/manifest';
import { openCacheFile } from '../../formats/cache-file/open';
import { type Blueprint, leavesOf, mapTree } from '../../formats/contents';
import { layoutOf } from '../../formats/mlx/layout';
import { openMlxFile } from '../../formats/mlx/load';
import { looksLikeSafetensors, readHeader } from '../../formats/safetensors';
import { fileSource, refusal } from '../../formats/source';
import { show } from '../../util/errors';
import { withInputFile } from '../../util/io/file';
import { formatBytes, formatCount, type Row } from '../format';
import type { Inspector, Report } from './inspector';

const SHOWN_ROWS = 8;

/** Options that are not worth a mention. */
const DEFAULTS: Record<string, unknown> = { sinks: 0, contiguous: false, role: 'target' };

interface Layer extends Blueprint {
  /** In mlx-lm. */
  readonly class?: string;
}

interface Contents {
  byteLength: number;
  rowOffsets: readonly number[];
  shiftedFrom?: readonly number[];
  metadata: Record<string, string>;
}

export const inspectSafetensors: Inspector = async ({ path, start }) => {
  if (!looksLikeSafetensors(start)) return null;
  return withInputFile(path, async (file): Promise<Report> => {
    const source = fileSource(file);
    const header = await readHeader(source);
    const byteLength = file.size;
    if (isCacheFile(header)) {
      const { manifest } = await openCacheFile(file);
      const { version, lengths: rowOffsets, shiftedFrom, layers, models, metadata } = manifest;
      const facts = { byteLength, rowOffsets, shiftedFrom, layers, models, metadata };
      const data = { kind: 'cache', version, ...facts };
      const rows = rowsOf(`version ${version}, checksums correct`, data, leavesOf(layers));
      return { title: 'metal-kv cache', rows, data };
    }
    if (!layoutOf(header.metadata)) {
      const reason = 'it is a safetensors file, but of neither metal-kv nor mlx-lm';
      throw refusal(source, reason, 'ERR_INCOMPATIBLE');
    }
    const { plan } = await openMlxFile(file);
    const { layout, lengths: rowOffsets, metadata } = plan;
    const layers = mapTree(plan.layers, ({ stored, kind, options }): Layer => {
      return { class: stored.className, kind, options };
    });
    const data = { kind: 'mlx-lm', layout, byteLength, rowOffsets, layers, metadata };
    const rows = rowsOf(`the layout of mlx-lm ${layout}`, data, leavesOf(layers));
    return { title: 'mlx-lm prompt cache', rows, data };
  });
};

function rowsOf(format: string, contents: Contents, layers: readonly Layer[]): Row[] {
  const counts = new Map<string, number>();
  for (const text of layers.map(describeLayer)) counts.set(text, (counts.get(text) ?? 0) + 1);
  const { shiftedFrom } = contents;
  const shifts: Row[] = shiftedFrom ? [['Before a discard', describeRows(shiftedFrom)]] : [];
  return [
    ['Size', formatBytes(contents.byteLength)],
    ['Format', format],
    ['Tokens', describeRows(contents.rowOffsets)],
    ...shifts,
    ...[...counts].map(([text, count]): Row => [formatCount(count, 'layer'), text]),
    ...Object.entries(contents.metadata).map(([key, value]): Row => [
      'Metadata',
      `${show(key)}: ${show(value)}`,
    ]),
  ];
}

function describeRows(lengths: readonly number[]): string {
  if (lengths.length === 0) return 'none, and no rows';
  const shown =
    lengths.slice(0, SHOWN_ROWS).join(', ') + (lengths.length > SHOWN_ROWS ? ', …' : '');
  return `${shown} in ${formatCount(lengths.length, 'row')}`;
}

function describeLayer(layer: Layer): string {
  const options = layer.options as Record<string, unknown>;
  const isQuantized = [options.dtype, options.valueDtype].some((t) => t === 'q8' || t === 'q4');
  const implied: Record<string, unknown> = {
    ...DEFAULTS,
    valueDim: options.headDim,
    valueDtype: options.dtype,
    ...(!isQuantized && { groupSize: options.groupSize, scaleDtype: options.scaleDtype }),
    ...(!(options.window ?? options.chunkSize ?? options.exactTokens) && {
      rewindSlack: options.rewindSlack,
    }),
  };
  const telling = Object.entries(options).filter(
    ([key, value]) => value !== undefined && value !== implied[key],
  );
  const text = inspect(Object.fromEntries(telling), { breakLength: Infinity, compact: true });
  return `${layer.class ?? layer.kind} ${text}`;
}
