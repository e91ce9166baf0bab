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
  FullRetention,
  type Retention,
  RingRetention,
  WindowRetention,
} from '../sequence/retention';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';
import { checkMaxTokens, type Description } from './description';

/** The geometry of a `KVCache`. */
export interface KVCacheOptions {
  /** Heads of keys and of values. Query heads are a multiple of it. */
  kvHeads: number;
  /** Values in one head's key. */
  headDim: number;
  /** Values in one head's value. Default: `headDim`. */
  valueDim?: number;
  /** How keys are stored. Default `'f16'`, which turns values past 65,504 into infinity. */
  dtype?: StorageType;
  /** How values are stored. Default: `dtype`. */
  valueDtype?: StorageType;
  /** Values that share a scale and a bias in q8 and q4: 32, 64 (the default) or 128. */
  groupSize?: number;
  /** How those scales and biases are stored. Default `'f16'`, which clamps values to ±65,504. */
  scaleDtype?: FloatType;
  /** A query sees this many positions, its own included. Default: all. */
  window?: number;
  /** With a window, the first positions, which every query sees. Default 0. */
  sinks?: number;
  /** With a window, how far the cache can always rewind after a write. Default 16. */
  rewindSlack?: number;
  /** The most tokens that a row may have. */
  maxTokens?: number;
  /** Gives each row one buffer that never moves. Forks and snapshots then copy. Default false. */
  contiguous?: boolean;
}

export type KVGeometry = Required<Omit<KVCacheOptions, 'window' | 'maxTokens'>> &
  Pick<KVCacheOptions, 'window' | 'maxTokens'>;

export const DEFAULT_SLACK = 16;

const KEYS = [
  'kvHeads',
  'headDim',
  'valueDim',
  'dtype',
  'valueDtype',
  'groupSize',
  'scaleDtype',
  'window',
  'sinks',
  'rewindSlack',
  'maxTokens',
  'contiguous',
] as const;

export function checkKVOptions(options: unknown): KVGeometry {
  const given = check.options('options', options, KEYS);
  const { headDim, valueDim = headDim, dtype = 'f16', valueDtype = dtype, window } = given;
  const {
    groupSize = 64,
    scaleDtype = 'f16',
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
    window: window === undefined ? undefined : check.integer('window', window, 1, MAX_POSITION),
    sinks: check.integer('sinks', sinks, 0, MAX_POSITION),
    rewindSlack: check.integer('rewindSlack', rewindSlack, 0, MAX_POSITION),
    maxTokens: checkMaxTokens(given.maxTokens),
    contiguous: check.boolean('contiguous', contiguous),
  };
  if (geometry.sinks > 0 && window === undefined)
    throw expected('sinks', '0 without a window', sinks);
  const slots = geometry.sinks + (geometry.window ?? 0) + geometry.rewindSlack;
  if (geometry.contiguous && slots > MAX_POSITION) {
    throw expected('sinks + window + rewindSlack', `at most ${MAX_POSITION}`, slots);
  }
  checkGroups(geometry);
  return geometry;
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

function retentionOf({ window, sinks, rewindSlack, contiguous }: KVGeometry): Retention {
  if (window === undefined) return new FullRetention();
  return new (contiguous ? RingRetention : WindowRetention)(window, sinks, rewindSlack);
}

export function describeKV(given: unknown): Description<KVGeometry> {
  const options = checkKVOptions(given);
  const { kvHeads, groupSize, scaleDtype, maxTokens = Infinity, contiguous } = options;
  const planes = [
    new Plane('keys', options.dtype, kvHeads, options.headDim, groupSize, scaleDtype),
    new Plane('values', options.valueDtype, kvHeads, options.valueDim, groupSize, scaleDtype),
  ];
  const signature = options.window === undefined ? 'kv:full' : 'kv:sliding';
  const retention = retentionOf(options);
  return { spec: { signature, planes, hasHeads: true, retention, maxTokens, contiguous }, options };
}
