// The layer of mlx-lm that holds what a layer of ours does.

import { type FloatType, isQuantized, type Plane } from '../../device/dtype';
import { countPositions } from '../../memory/page';
import type { RecurrentCacheOptions } from '../../models/recurrent';
import type { Fill } from '../../sequence/row';
import type { LayerSpec } from '../../sequence/spec';
import { expected, MetalKVError } from '../../util/errors';
import type { LayerContents, Tree } from '../contents';
import { ELEMENT_TYPE_OF } from '../safetensors';
import type { Document } from './document';
import {
  ATTENTION_CLASSES,
  type AttentionClass,
  type Fields,
  MAX_HEADS,
  type Place,
} from './layout';
import type { PlacedRow } from './rows';

/** Tensors that one plane of a layer fills. */
export interface Output {
  readonly layer: LayerContents;
  readonly plane: number;
  readonly tensors: readonly string[];
  readonly rows: readonly PlacedRow[];
}

/** A layer's rows as mlx-lm has them: in time order, and padded on the left to `slots`. */
interface Arrangement {
  readonly className: AttentionClass;
  readonly fields: Fields;
  readonly slots: number;
  readonly rows: readonly PlacedRow[];
}

/** Describes layers in a document, and lists the tokens that remain to be written. */
export class Exporter {
  readonly outputs: Output[] = [];

  constructor(
    private readonly document: Document,
    private readonly chunked: boolean,
  ) {}

  add(node: Tree<LayerContents>, place: Place): void {
    if (Array.isArray(node)) {
      this.document.addClass(place, 'CacheList');
      node.forEach((member, i) => this.add(member, place.child(i)));
    } else if (node.kind === 'recurrent') {
      this.addStates(node, place);
    } else if (node.spec.planes.some(({ name }) => name === 'dsa')) {
      // As mlx-lm's sparse attention has it: the indexer is a second cache.
      this.document.addClass(place, 'CacheList');
      this.addAttention(node, place.child(0), [0, 1]);
      this.addAttention(node, place.child(1), this.document.layout === '0.31' ? [2] : [2, 2]);
    } else {
      this.addAttention(node, place, [...node.spec.planes.keys()]);
    }
  }

  private addStates(from: LayerContents, place: Place): void {
    const { document } = this;
    const rows = fillsOf(from).map(({ length, oldest }) => {
      const runs = length > 0 ? [{ start: length - 1, end: length, slot: 0 }] : [];
      return { length, oldest, runs };
    });
    document.addClass(place, 'ArraysCache');
    from.spec.planes.forEach(({ dtype }, plane) => {
      const name = document.layout === '0.31' ? place.item(plane) : place.item(0, plane);
      const shape = [rows.length, ...(from.options as RecurrentCacheOptions).shapes[plane]];
      document.addTensor(name, ELEMENT_TYPE_OF[dtype as FloatType], shape);
      this.outputs.push({ layer: from, plane, tensors: [name], rows });
    });
    document.addNoFields(place);
  }

  /** `planes` are those of its keys and values. Values that it lacks have no width. */
  private addAttention(from: LayerContents, place: Place, planes: readonly number[]): void {
    const { document } = this;
    const { className, fields, slots, rows } = this.arrange(from, place);
    document.addClass(place, className);
    for (const index of [0, 1]) {
      const plane = planes.at(index);
      const { dtype, heads, dim, groupSize, scaleDtype } = from.spec.planes[plane ?? planes[0]];
      const tensors = place.plane(index, isQuantized(dtype));
      const shape = (size: number): number[] => [rows.length, heads, slots, size];
      if (isQuantized(dtype)) {
        const [codes, ...groups] = tensors;
        document.addTensor(codes, 'U32', shape((dim * bitsOf(dtype)) / 32));
        for (const name of groups) {
          document.addTensor(name, ELEMENT_TYPE_OF[scaleDtype], shape(dim / groupSize));
        }
      } else {
        document.addTensor(
          tensors[0],
          ELEMENT_TYPE_OF[dtype],
          shape(plane === undefined ? 0 : dim),
        );
      }
      if (plane !== undefined) this.outputs.push({ layer: from, plane, tensors, rows });
    }
    if (ATTENTION_CLASSES[className].batched) {
      const lengths = rows.map(({ length }) => length);
      const leftPadding = lengths.map((length) => slots - length);
      document.addIntegers(place.item(2), lengths);
      document.addIntegers(place.item(3), leftPadding);
    }
    document.addFields(place, className, fields);
  }

  private arrange(from: LayerContents, place: Place): Arrangement {
    const { spec } = from;
    const { retention, planes } = spec;
    const { window, sinks } = retention;
    const fills = fillsOf(from);
    const refuse = (what: string): MetalKVError =>
      new MetalKVError(
        'ERR_UNSUPPORTED',
        `Cannot save layer ${place.label} (${spec.signature}): mlx-lm has no class for ${what}`,
      );
    if (planes[0].heads > MAX_HEADS) {
      const name = `the heads of layer ${place.label}`;
      throw expected(name, `at most ${MAX_HEADS}`, planes[0].heads, 'ERR_OUT_OF_RANGE');
    }
    const className = classOf(spec, fills, this.chunked, refuse);
    const offset = fills.reduce((longest, { length }) => Math.max(longest, length), 0);
    const start = fills.reduce((latest, { oldest }) => Math.max(latest, oldest), 0);
    const isChunked = className === 'ChunkedKVCache';
    if (isChunked && start > 0 && this.document.layout === '0.31') {
      throw refuse('a chunked layer that has dropped tokens, before 0.32');
    }

    const held = fills.map(({ length, oldest }) => {
      if (isChunked) return retention.sinksAnd(start, length);
      if (!retention.covers(oldest, length)) throw refuse('a ring that is not full');
      return retention.neededAt(length);
    });
    const slots = held.reduce((most, ranges) => Math.max(most, countPositions(ranges)), 0);
    const rows = held.map((ranges, row) => ({
      ...fills[row],
      runs: ranges.map((range, i) => ({ ...range, slot: slots - countPositions(ranges.slice(i)) })),
    }));
    const { dtype, groupSize } = planes[0];
    // Each class takes those that it has.
    const fields = {
      offset,
      idx: slots,
      groupSize,
      bits: bitsOf(dtype),
      keep: sinks,
      maxSize: sinks + window,
      chunkSize: window,
      startPosition: start,
    };
    return { className, fields, slots, rows };
  }
}

const bitsOf = (dtype: Plane['dtype']): number => (dtype === 'q4' ? 4 : 8);

/** A cache with no rows is written as one empty row. */
function fillsOf({ fills }: LayerContents): readonly Fill[] {
  return fills.length === 0 ? [{ length: 0, oldest: 0 }] : fills;
}

function classOf(
  { planes, retention, signature }: LayerSpec,
  fills: readonly Fill[],
  windowsAreChunks: boolean,
  refuse: (what: string) => MetalKVError,
): AttentionClass {
  const dtypes = planes.map(({ dtype }) => dtype);
  const alike = (className: AttentionClass, what: string): AttentionClass => {
    if (fills.every(({ length }) => length === fills[0].length)) return className;
    throw refuse(`${what} rows of different lengths`);
  };
  const chunked = windowsAreChunks || signature === 'kv:chunked';
  if (dtypes.some(isQuantized)) {
    if (planes.some(({ rotated }) => rotated)) throw refuse('tokens stored with the option rotate');
    if (retention.needsCheckpoints) throw refuse(`a quantized ${chunked ? 'chunk' : 'window'}`);
    if (dtypes[0] !== dtypes[1]) throw refuse(`keys in ${dtypes[0]} with values in ${dtypes[1]}`);
    return alike('QuantizedKVCache', 'quantized');
  }
  if (!retention.needsCheckpoints) return fills.length > 1 ? 'BatchKVCache' : 'KVCache';
  if (chunked && retention.sinks > 0) throw refuse('a chunked layer with sinks');
  if (chunked) return alike('ChunkedKVCache', 'chunked');
  if (retention.sinks > 0) return alike('RotatingKVCache', 'sinks in');
  return fills.length > 1 ? 'BatchRotatingKVCache' : 'RotatingKVCache';
}
