// Where mlx-lm puts each part of a prompt cache. See docs/formats.md.

/** The two ways in which mlx-lm lays out a prompt cache, each named by a release that writes it. */
export type MlxLayout = '0.31' | '0.32';

/** Each head is read and written by itself, so their number has to be sane. */
export const MAX_HEADS = 4096;

/** What the keys of the metadata begin with. */
export const PREFIXES = {
  '0.31': { fields: '0.', user: '1.', classes: '2.' },
  '0.32': { user: '0.', classes: '1.', scalars: '2.' },
} as const;

/** Neither has a marker. The newer one's list of scalars begins with an empty placeholder. */
export function layoutOf(metadata: ReadonlyMap<string, string>): MlxLayout | undefined {
  const first = metadata.get('2.0');
  if (first === '') return metadata.has('1.0') ? '0.32' : undefined;
  return first === undefined ? undefined : '0.31';
}

/** The numbers that describe an attention cache. `idx` is the slot that is written next. */
export type Field =
  | 'offset'
  | 'idx'
  | 'keep'
  | 'maxSize'
  | 'rotated'
  | 'groupSize'
  | 'bits'
  | 'chunkSize'
  | 'startPosition';

export type Fields = Partial<Record<Field, number>>;

interface ClassLayout {
  /** Whether each row's offset and left padding follow the keys and values. */
  readonly batched?: boolean;
  /** As strings in the metadata. */
  readonly '0.31': readonly Field[];
  /** As scalar tensors, after the others. */
  readonly '0.32': readonly Field[];
  /** Where still older releases have one more string, their growth step. */
  readonly stepAt?: number;
}

const CLASSES = {
  KVCache: { '0.31': [], '0.32': ['offset'] },
  ConcatenateKVCache: { '0.31': [], '0.32': [] },
  QuantizedKVCache: {
    '0.31': ['offset', 'groupSize', 'bits'],
    '0.32': ['offset', 'groupSize', 'bits'],
    stepAt: 0,
  },
  RotatingKVCache: {
    '0.31': ['keep', 'maxSize', 'offset', 'idx'],
    '0.32': ['offset', 'keep', 'maxSize', 'idx'],
    stepAt: 2,
  },
  ChunkedKVCache: {
    '0.31': ['chunkSize', 'startPosition'],
    '0.32': ['offset', 'chunkSize', 'startPosition'],
  },
  BatchKVCache: { batched: true, '0.31': [], '0.32': ['idx'] },
  BatchRotatingKVCache: {
    batched: true,
    '0.31': ['maxSize', 'offset', 'idx', 'rotated'],
    '0.32': ['maxSize', 'offset', 'idx', 'rotated'],
  },
} as const;

export type AttentionClass = keyof typeof CLASSES;

export const ATTENTION_CLASSES: Record<AttentionClass, ClassLayout> = CLASSES;

/** Where a layer lies in a file. Nested layers have longer paths. */
export class Place {
  private constructor(
    readonly layout: MlxLayout,
    /** For errors, such as `3.1`. */
    readonly label: string,
    /** What the names of its tensors begin with. */
    readonly tensors: string,
    /** The key of its class in the metadata; or, in a list of 0.32, the name of a tensor. */
    readonly classKey: string,
    /** In 0.31, what the keys of its fields begin with. */
    readonly fields: string,
  ) {}

  static ofLayer(layout: MlxLayout, index: number): Place {
    const label = String(index);
    const fields = PREFIXES['0.31'].fields + label;
    return new Place(layout, label, label, PREFIXES[layout].classes + label, fields);
  }

  get classIsTensor(): boolean {
    return this.layout === '0.32' && this.label.includes('.');
  }

  /** A member of the `CacheList` that lies here. */
  child(index: number): Place {
    const { layout, fields } = this;
    const [label, path] = [`${this.label}.${index}`, `${this.tensors}.${index}`];
    return layout === '0.31'
      ? new Place(layout, label, path, `${fields}.0.${index}`, `${fields}.1.${index}`)
      : new Place(layout, label, `${path}.0`, `${path}.1`, '');
  }

  /** The name of an item of its state. */
  item(...indices: number[]): string {
    return [this.tensors, ...indices].join('.');
  }

  /** The tensors of its keys (0) or values (1). Quantized ones are codes, scales and biases. */
  plane(index: number, quantized: boolean): string[] {
    return quantized ? [0, 1, 2].map((part) => this.item(index, part)) : [this.item(index)];
  }
}
