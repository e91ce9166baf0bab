import {
  FLOAT_TYPES,
  type FloatType,
  GROUP_SIZES,
  isQuantized,
  MAX_POSITION,
  Plane,
  STORAGE_TYPES,
  type StorageType,
} from '../device/dtype';
import {
  ExactRetention,
  FullRetention,
  type Retention,
  RingRetention,
  WindowRetention,
} from '../sequence/retention';
import type { LayerSpec } from '../sequence/spec';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';
import { checkMaxTokens, type Description } from './description';

/** The options of a `KVCache`. */
export interface KVCacheOptions {
  /** The number of key and value heads. The number of query heads is a multiple of it. */
  kvHeads: number;
  /** The size of one head's key. */
  headDim: number;
  /** The size of one head's value. Default: `headDim`. */
  valueDim?: number | undefined;
  /** How keys are stored. Default `'f16'`, which turns values past 65,504 into infinity. */
  dtype?: StorageType | undefined;
  /** How values are stored. Default: `dtype`. */
  valueDtype?: StorageType | undefined;
  /**
   * How many numbers share a scale and a bias in q8 and q4: 32, 64 (the default) or 128. It must
   * divide the head size.
   */
  groupSize?: number | undefined;
  /** How those scales and biases are stored. Default `'f16'`, which clamps values to ±65,504. */
  scaleDtype?: FloatType | undefined;
  /**
   * Multiplies each head by a Hadamard matrix before it is quantized, which spreads a few large
   * values over all and makes q4 far more accurate. `attend` and `fetch` undo it. Default false.
   */
  rotate?: boolean | undefined;
  /**
   * With q8 or q4, each query sees its last so many positions unquantized, from copies in
   * `scaleDtype`. Where those are gone, as after a long rewind, it sees the quantized ones. Default
   * 0.
   */
  exactTokens?: number | undefined;
  /**
   * Makes it a sliding window: a query sees this many positions, its own included. Default: all.
   */
  window?: number | undefined;
  /** With a window, the number of first positions that every query sees too. Default 0. */
  sinks?: number | undefined;
  /**
   * In place of a window, as in Llama 4: positions are cut into chunks of this many, and a query
   * sees only those of its own chunk, up to itself. A `window` beside it has to be the same number.
   */
  chunkSize?: number | undefined;
  /**
   * How many positions are kept behind a window, a chunk or the exact tokens, so that a row can
   * always be rewound that far after a write. Default 16.
   */
  rewindSlack?: number | undefined;
  /** The most tokens that a row may have. More is `ERR_CAPACITY`. Default: no bound. */
  maxTokens?: number | undefined;
  /**
   * Gives each row one buffer that never moves, for kernels that cannot follow a page table. Forks
   * and snapshots then copy. Default false.
   */
  contiguous?: boolean | undefined;
}

type Unbounded = 'window' | 'chunkSize' | 'maxTokens';

export type KVGeometry = Required<Omit<KVCacheOptions, Unbounded>> &
  Pick<KVCacheOptions, Unbounded>;

export const DEFAULT_SLACK = 16;

const KEYS = [
  'kvHeads',
  'headDim',
  'valueDim',
  'dtype',
  'valueDtype',
  'groupSize',
  'scaleDtype',
  'rotate',
  'exactTokens',
  'window',
  'sinks',
  'chunkSize',
  'rewindSlack',
  'maxTokens',
  'contiguous',
] as const;

export function checkKVOptions(options: unknown): KVGeometry {
  const given = check.options('options', options, KEYS);
  const { headDim, valueDim = headDim, dtype = 'f16', valueDtype = dtype } = given;
  const {
    groupSize = 64,
    scaleDtype = 'f16',
    rotate = false,
    exactTokens = 0,
    sinks = 0,
    rewindSlack = DEFAULT_SLACK,
    contiguous = false,
  } = given;
  const geometry = {
    kvHeads: check.integer('kvHeads', given.kvHeads, 1),
    headDim: check.integer('headDim', headDim, 1),
    valueDim: check.integer('valueDim', valueDim, 1),
    dtype: check.oneOf('dtype', dtype, STORAGE_TYPES),
    valueDtype: check.oneOf('valueDtype', valueDtype, STORAGE_TYPES),
    groupSize: check.oneOf('groupSize', groupSize, GROUP_SIZES),
    scaleDtype: check.oneOf('scaleDtype', scaleDtype, FLOAT_TYPES),
    rotate: check.boolean('rotate', rotate),
    exactTokens: check.integer('exactTokens', exactTokens, 0, MAX_POSITION),
    window: checkReach('window', given.window),
    sinks: check.integer('sinks', sinks, 0, MAX_POSITION),
    chunkSize: checkReach('chunkSize', given.chunkSize),
    rewindSlack: check.integer('rewindSlack', rewindSlack, 0, MAX_POSITION),
    maxTokens: checkMaxTokens(given.maxTokens),
    contiguous: check.boolean('contiguous', contiguous),
  };
  const { window, chunkSize } = geometry;
  if (window && chunkSize && window !== chunkSize) {
    throw expected('chunkSize', `nothing, or ${window}, beside a window`, chunkSize);
  }
  if (geometry.sinks > 0 && (!window || chunkSize)) {
    throw expected('sinks', '0 without a window, or in chunks,', sinks);
  }
  const slots = geometry.sinks + (window ?? chunkSize ?? 0) + geometry.rewindSlack;
  if (geometry.contiguous && slots > MAX_POSITION) {
    throw expected('sinks + window + rewindSlack', `at most ${MAX_POSITION}`, slots);
  }
  checkGroups(geometry);
  return geometry;
}

function checkReach(name: string, value: unknown): number | undefined {
  return value === undefined ? undefined : check.integer(name, value, 1, MAX_POSITION);
}

function checkGroups({ headDim, valueDim, dtype, valueDtype, groupSize }: KVGeometry): void {
  const sizes = [
    ...(isQuantized(dtype) ? [headDim] : []),
    ...(isQuantized(valueDtype) ? [valueDim] : []),
  ];
  const odd = sizes.find((size) => size % groupSize !== 0);
  if (odd === undefined) return;
  const works = GROUP_SIZES.findLast((group) => sizes.every((size) => size % group === 0));
  const remedy = works
    ? `use groupSize: ${works}`
    : 'none of 32, 64 and 128 does, so store it as f16 or bf16';
  throw new MetalKVError(
    'ERR_INVALID_ARGUMENT',
    `A groupSize of ${groupSize} does not divide the head size ${odd}; ${remedy}`,
  );
}

function retentionOf({ window, sinks, chunkSize, rewindSlack, contiguous }: KVGeometry): Retention {
  const size = window ?? chunkSize;
  if (size === undefined) return new FullRetention();
  const Kind = contiguous ? RingRetention : WindowRetention;
  return new Kind(size, sinks, rewindSlack, chunkSize);
}

/** None if there is nothing to copy, since every token is exact as it is. */
function exactSpecOf(spec: LayerSpec, options: KVGeometry): LayerSpec | undefined {
  const { exactTokens, scaleDtype, rewindSlack } = options;
  if (exactTokens === 0 || !spec.planes.some(({ dtype }) => isQuantized(dtype))) return undefined;
  const planes = spec.planes.map(
    ({ name, dtype, heads, dim }) =>
      new Plane(`exact_${name}`, isQuantized(dtype) ? scaleDtype : dtype, heads, dim),
  );
  const retention = new ExactRetention(spec.retention, exactTokens, rewindSlack);
  return { ...spec, signature: 'exact', planes, retention, contiguous: false };
}

export function describeKV(given: unknown): Description<KVGeometry> {
  const options = checkKVOptions(given);
  const { kvHeads, groupSize, scaleDtype, rotate, maxTokens = Infinity, contiguous } = options;
  const planeOf = (name: string, dtype: StorageType, dim: number): Plane =>
    new Plane(name, dtype, kvHeads, dim, groupSize, scaleDtype, rotate && isQuantized(dtype));
  const spec = {
    signature: options.chunkSize ? 'kv:chunked' : options.window ? 'kv:sliding' : 'kv:full',
    planes: [
      planeOf('keys', options.dtype, options.headDim),
      planeOf('values', options.valueDtype, options.valueDim),
    ],
    hasHeads: true,
    ropePlane: 0,
    retention: retentionOf(options),
    maxTokens,
    contiguous,
  };
  return { spec, exact: exactSpecOf(spec, options), options };
}
