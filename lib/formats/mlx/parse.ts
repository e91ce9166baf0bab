// Reads what an mlx-lm file says of each layer, from either layout into one form.

import { MAX_BATCH } from '../../sequence/layer';
import * as check from '../../util/check';
import { expected, type MetalKVError, show } from '../../util/errors';
import type { InputFile } from '../../util/io/file';
import { isCacheFile } from '../cache-file/manifest';
import { checkLayerCount, MAX_DEPTH, MAX_PLANE_ROWS, type Tree } from '../contents';
import { metadataUnder } from '../options';
import type { Header, TensorEntry } from '../safetensors';
import { refusal, type Source } from '../source';
import {
  ATTENTION_CLASSES,
  type AttentionClass,
  type Fields,
  layoutOf,
  type MlxLayout,
  Place,
  PREFIXES,
} from './layout';

export interface StoredLayer {
  /** For errors, such as "layer 3 (KVCache)". */
  readonly name: string;
  readonly className: AttentionClass | 'ArraysCache';
  /** The tensors of its keys and of its values; or one for each recurrent state. */
  readonly planes: TensorEntry[][];
  readonly fields: Fields;
  /** Of a batch class, for each row. */
  readonly offsets?: number[];
  readonly leftPadding?: number[];
}

export interface StoredFile {
  readonly layout: MlxLayout;
  readonly layers: Tree<StoredLayer>[];
  readonly metadata: Record<string, string>;
}

const INTEGER_READERS: Partial<Record<string, (bytes: Buffer, index: number) => number>> = {
  BOOL: (bytes, index) => bytes[index],
  I32: (bytes, index) => bytes.readInt32LE(4 * index),
  U32: (bytes, index) => bytes.readUInt32LE(4 * index),
  I64: (bytes, index) => Number(bytes.readBigInt64LE(8 * index)),
};

const MAX_CLASS_NAME = 256;

export async function parseFile(
  file: InputFile,
  source: Source,
  header: Header,
): Promise<StoredFile> {
  const layout = layoutOf(header.metadata);
  if (!layout) {
    const reason = isCacheFile(header)
      ? 'saveCache wrote it; use loadCache'
      : 'it is a safetensors file, but not an mlx-lm prompt cache';
    throw refusal(source, reason, 'ERR_INCOMPATIBLE');
  }
  const parser = new Parser(file, source, header);
  const layers = await parser.list((index) => Place.ofLayer(layout, index), 0);
  parser.assertAllUsed();
  return { layout, layers, metadata: metadataUnder(header.metadata, PREFIXES[layout].user) };
}

class Parser {
  private readonly metadata: ReadonlyMap<string, string>;
  /** Those that no layer has claimed yet. */
  private readonly tensors: Map<string, TensorEntry>;
  private layerCount = 0;
  private integersLeft = 2 * MAX_PLANE_ROWS;

  constructor(
    private readonly file: InputFile,
    private readonly source: Source,
    header: Header,
  ) {
    this.metadata = header.metadata;
    this.tensors = new Map(header.tensors.map((tensor) => [tensor.name, tensor]));
  }

  async list(placeOf: (index: number) => Place, depth: number): Promise<Tree<StoredLayer>[]> {
    if (depth >= MAX_DEPTH) throw this.unsupported(`its lists nest over ${MAX_DEPTH} deep`);
    const layers: Tree<StoredLayer>[] = [];
    for (;;) {
      const place = placeOf(layers.length);
      const className = await this.classAt(place);
      if (className === undefined) return layers;
      layers.push(await this.layer(place, className, depth));
    }
  }

  /** State that a later mlx-lm has added must not be lost in silence. */
  assertAllUsed(): void {
    const [unknown] = this.tensors.keys();
    if (unknown === undefined) return;
    throw this.unsupported(`the tensor ${show(unknown)} has no place in any layer's class`);
  }

  private async classAt(place: Place): Promise<string | undefined> {
    if (!place.classIsTensor) return this.metadata.get(place.classKey);
    if (!this.tensors.has(place.classKey)) return undefined;
    return String.fromCharCode(...(await this.integers(place.classKey, MAX_CLASS_NAME)));
  }

  private async layer(place: Place, className: string, depth: number): Promise<Tree<StoredLayer>> {
    const name = `layer ${place.label} (${className.slice(0, MAX_CLASS_NAME)})`;
    if (className === 'CacheList') {
      const members = await this.list((index) => place.child(index), depth + 1);
      if (members.length > 0) return members;
      throw this.unsupported(`${name} does not name the classes of its members`);
    }
    checkLayerCount(++this.layerCount);
    if (className === 'ArraysCache' || className === 'MambaCache') return this.arrays(place, name);
    if (Object.hasOwn(ATTENTION_CLASSES, className)) {
      return this.attention(place, name, className as AttentionClass);
    }
    throw this.unsupported(`${name} is of a class that metal-kv cannot represent`);
  }

  private arrays(place: Place, name: string): StoredLayer {
    const path = this.tensors.has(place.item(0, 0)) ? [0] : [];
    const planes: TensorEntry[][] = [];
    while (this.tensors.has(place.item(...path, planes.length))) {
      planes.push([this.take(place.item(...path, planes.length))]);
    }
    // The padding and lengths of a prefill mask its inputs, and say nothing of the states.
    if (path.length > 0) for (const index of [1, 2]) this.tensors.delete(place.item(index));
    if (planes.length === 0 || planes.some(([{ bytes }]) => bytes === 0)) throw this.empty(name);
    return { name, className: 'ArraysCache', planes, fields: {} };
  }

  private async attention(
    place: Place,
    name: string,
    className: AttentionClass,
  ): Promise<StoredLayer> {
    // Python's None is saved as a tensor of shape [0].
    if (this.tensors.get(place.item(0))?.shape.join() === '0') throw this.empty(name);
    const planes = [0, 1].map((index) =>
      place.plane(index, className === 'QuantizedKVCache').map((tensor) => this.take(tensor)),
    );
    const { batched, [place.layout]: names } = ATTENTION_CLASSES[className];
    const offsets = batched ? await this.integers(place.item(2), MAX_BATCH) : undefined;
    const leftPadding = batched ? await this.integers(place.item(3), MAX_BATCH) : undefined;

    const values: unknown[] = place.layout === '0.31' ? this.strings(place, name, className) : [];
    while (values.length < names.length) {
      values.push((await this.integers(place.item((batched ? 4 : 2) + values.length), 1))[0]);
    }
    const fields: Fields = {};
    names.forEach((field, i) => (fields[field] = check.integer(`${field} of ${name}`, values[i])));
    return { name, className, planes, fields, offsets, leftPadding };
  }

  /** The fields of a layer in 0.31, as numbers where they are such. */
  private strings(place: Place, name: string, className: AttentionClass): unknown[] {
    const { '0.31': names, stepAt } = ATTENTION_CLASSES[className];
    const texts: string[] = [];
    for (let text; (text = this.metadata.get(`${place.fields}.${texts.length}`)) !== undefined;) {
      texts.push(text);
    }
    if (stepAt !== undefined && texts.length === names.length + 1) texts.splice(stepAt, 1);
    if (texts.length !== names.length) {
      throw expected(`the fields of ${name}`, names.join(', ') || 'none', texts);
    }
    return texts.map((text, i) => {
      if (names[i] === 'rotated') return Number(text === 'True');
      return /^\d+$/.test(text) ? Number(text) : text;
    });
  }

  private take(name: string): TensorEntry {
    const tensor = this.tensors.get(name);
    if (!tensor) throw refusal(this.source, `it has no tensor ${show(name)}`);
    this.tensors.delete(name);
    return tensor;
  }

  private async integers(name: string, most: number): Promise<number[]> {
    const { dtype, shape, offset, bytes } = this.take(name);
    const read = INTEGER_READERS[dtype];
    const count = shape.at(0) ?? 1;
    if (!read || shape.length > 1 || count > Math.min(most, this.integersLeft)) {
      const what = `at most ${Math.min(most, this.integersLeft)} integers`;
      throw expected(`tensor ${show(name)}`, what, { dtype, shape });
    }
    this.integersLeft -= count;
    const buffer = Buffer.alloc(bytes);
    await this.file.readInto(buffer, offset);
    return Array.from({ length: count }, (_, index) => read(buffer, index));
  }

  private empty(name: string): MetalKVError {
    return this.unsupported(`${name} was never written to, so the file does not give its shape`);
  }

  private unsupported(reason: string): MetalKVError {
    return refusal(this.source, reason, 'ERR_UNSUPPORTED');
  }
}
