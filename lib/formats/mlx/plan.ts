// All that can be known of an mlx-lm file without a device.

import { DEFAULT_SLACK } from '../../models/kv';
import { MAX_BATCH } from '../../sequence/layer';
import * as check from '../../util/check';
import { expected, show } from '../../util/errors';
import type { InputFile } from '../../util/io/file';
import { type Blueprint, checkRowCount, leavesOf, mapTree, type Tree } from '../contents';
import { readHeader } from '../safetensors';
import { blame, fileSource } from '../source';
import { blueprintOf, unsupported } from './geometry';
import { parseFile, type StoredFile, type StoredLayer } from './parse';
import { batchSizeOf, guessLength, lengthsOf, type PlacedRow, placeRow } from './rows';
import { takeShifts } from './shifts';

export interface PlannedLayer extends Blueprint {
  readonly stored: StoredLayer;
  readonly rows: readonly PlacedRow[];
}

export interface Plan extends Omit<StoredFile, 'layers'> {
  readonly layers: Tree<PlannedLayer>;
  readonly lengths: readonly number[];
  /** For each row, where the tokens begin that a `discard` has moved, if it has any. */
  readonly shiftedFrom: readonly (number | undefined)[];
}

/** `offset` is the fill, for a file that gives none. */
export async function readPlan(file: InputFile, offset?: number): Promise<Plan> {
  const source = fileSource(file);
  const header = await readHeader(source);
  try {
    const stored = await parseFile(file, source, header);
    const lengths = commonLengths(leavesOf(stored.layers), offset);
    const { metadata, shiftedFrom } = takeShifts(stored.metadata, lengths);
    const layers = mapTree<StoredLayer, PlannedLayer>(stored.layers, (layer) =>
      planLayer(layer, lengths),
    );
    return { ...stored, metadata, layers, lengths, shiftedFrom };
  } catch (error) {
    throw blame(source, error);
  }
}

function commonLengths(layers: readonly StoredLayer[], offset: number | undefined): number[] {
  const batchSize = check.integer('the batch size', batchSizeOf(layers[0]), 1, MAX_BATCH);
  checkRowCount(layers.flatMap(({ planes }) => planes).length, batchSize);
  let first: { name: string; lengths: number[] } | undefined;
  for (const layer of layers) {
    const { name, offsets, leftPadding } = layer;
    blueprintOf(layer); // It checks the shapes, which are relied on from here.
    const sizes = [batchSizeOf(layer), offsets?.length, leftPadding?.length];
    const odd = sizes.find((size = batchSize) => size !== batchSize);
    if (odd !== undefined) throw expected(`the batch size of ${name}`, String(batchSize), odd);
    const lengths = lengthsOf(layer);
    if (!lengths) continue;
    first ??= { name, lengths };
    if (lengths.join() === first.lengths.join()) continue;
    const offsetsOf = `${show(lengths)}, and ${first.name} at ${show(first.lengths)}`;
    throw unsupported(layer, `stands at ${offsetsOf}`);
  }
  const guess = layers.reduce((most, layer) => Math.max(most, guessLength(layer)), 0);
  return first?.lengths ?? Array<number>(batchSize).fill(offset ?? guess);
}

function planLayer(stored: StoredLayer, lengths: readonly number[]): PlannedLayer {
  const rows = lengths.map((length, row) => placeRow(stored, row, length));
  const { chunkSize, startPosition = 0 } = stored.fields;
  // A chunked layer keeps all that it has. A ring drops what its last prefill left over.
  const slack = chunkSize && Math.max(DEFAULT_SLACK, lengths[0] - startPosition - chunkSize);
  return { ...blueprintOf(stored, slack), stored, rows };
}
