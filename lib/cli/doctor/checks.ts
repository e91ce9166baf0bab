// Small pieces of work that together reach every kernel, to run on two devices and compare.

import { KVCache } from '../../caches/kv-cache';
import { MLACache } from '../../caches/mla-cache';
import type { Device } from '../../device/device';
import { STORAGE_TYPES } from '../../device/dtype';
import type { Tensor } from '../../device/tensor';
import type { KVCacheOptions } from '../../models/kv';
import { messageOf } from '../../util/errors';

export interface KernelCheck {
  name: string;
  /** The Metal kernels that it is there for. */
  kernels: string[];
  /** The largest difference that is right. Stored values have to be the same bits. */
  tolerance: number;
  run(device: Device): number[];
}

const ATTENTION_TOLERANCE = 1e-4;
const GEOMETRY = { kvHeads: 2, headDim: 64 };
const LATENT = { kvLoraRank: 64, ropeHeadDim: 16, dsa: { headDim: 32 }, dtype: 'f16' } as const;

/** Irregular values in [-1, 1], which depend only on the arguments. */
export function sample(seed: number, ...shape: number[]): { data: Float32Array; shape: number[] } {
  const length = shape.reduce((count, size) => count * size);
  return { data: new Float32Array(length).map((_, i) => Math.sin(seed + i * i)), shape };
}

/** Multiples of 1/8, whose sums are exact in any order, so that a ranking has one right answer. */
function coarseSample(seed: number, ...shape: number[]): ReturnType<typeof sample> {
  return { data: sample(seed, ...shape).data.map((value) => Math.round(8 * value) / 8), shape };
}

function take(tensor: Tensor): number[] {
  using owned = tensor;
  return [...owned.toFloat32Array()];
}

function contents(cache: KVCache): number[] {
  using fetched = cache.fetch();
  return [...take(fetched.keys), ...take(fetched.values)];
}

/** Appends from device tensors, since small host inputs can go into a page with no kernel. */
function append(cache: KVCache, tokens: number, rows = 1): void {
  const shape = [rows, tokens, cache.kvHeads, cache.headDim];
  using keys = cache.device.tensor(sample(cache.offset, ...shape).data, shape);
  using values = cache.device.tensor(sample(cache.offset + 0.5, ...shape).data, shape);
  cache.append(keys, values);
}

function attend(
  device: Device,
  options: Partial<KVCacheOptions>,
  { tokens, queries }: { tokens: number; queries: number },
): number[] {
  using cache = new KVCache(device, { ...GEOMETRY, ...options });
  append(cache, tokens);
  const extras = cache.window ? { softcap: 5, sinkLogits: sample(1, 8) } : {};
  return take(cache.attend(sample(2, 1, queries, 8, cache.headDim), extras));
}

function latentCache(device: Device, tokens: number): MLACache {
  const cache = new MLACache(device, LATENT);
  cache.append(
    sample(1, 1, tokens, LATENT.kvLoraRank),
    sample(2, 1, tokens, LATENT.ropeHeadDim),
    coarseSample(3, 1, tokens, LATENT.dsa.headDim),
  );
  return cache;
}

const MOVES: Omit<KernelCheck, 'tolerance'>[] = [
  ...STORAGE_TYPES.map((dtype) => ({
    name: `store and fetch ${dtype}`,
    kernels: ['kv_store', 'kv_shift_out'],
    run(device: Device) {
      using cache = new KVCache(device, { ...GEOMETRY, dtype });
      append(cache, 37);
      return contents(cache);
    },
  })),
  {
    name: 'padded batch',
    kernels: ['kv_shift_in'],
    run(device) {
      using cache = new KVCache(device, GEOMETRY);
      cache.preparePrefill({ lengths: [9, 4], leftPadding: [0, 5] });
      append(cache, 9, 2);
      cache.finalizePrefill();
      return contents(cache);
    },
  },
  {
    name: 'sliding ring',
    kernels: ['kv_ring'],
    run(device) {
      const ring = { window: 8, sinks: 2, rewindSlack: 0, contiguous: true };
      using cache = new KVCache(device, { ...GEOMETRY, ...ring });
      for (const tokens of [7, 5, 1, 6]) append(cache, tokens);
      return contents(cache);
    },
  },
  {
    name: 'rotated store',
    kernels: ['kv_rotate_in', 'kv_rotate_out'],
    run(device) {
      using cache = new KVCache(device, { ...GEOMETRY, dtype: 'q4', rotate: true });
      append(cache, 9);
      return contents(cache);
    },
  },
  {
    name: 'discard',
    kernels: ['kv_turn_floats', 'kv_turn_codes'],
    run: (device) =>
      (['f16', 'q8'] as const).flatMap((dtype) => {
        using cache = new KVCache(device, { ...GEOMETRY, dtype });
        append(cache, 12);
        cache.discard(2, 7, { rope: { frequencies: [1, 0.1, 0.01] } });
        return contents(cache);
      }),
  },
  {
    name: 'copy on write',
    kernels: ['kv_copy'],
    // Whole words are copied by a blit, and anything else by the kernel.
    run: (device) =>
      [4, 3].flatMap((headDim) => {
        using cache = new KVCache(device, { kvHeads: 1, headDim });
        append(cache, 5);
        using fork = cache.fork();
        append(fork, 1);
        return contents(fork);
      }),
  },
];

const ATTENTION: Omit<KernelCheck, 'tolerance'>[] = [
  {
    name: 'decode attention',
    kernels: ['kv_attend_stream'],
    run: (device) =>
      STORAGE_TYPES.flatMap((dtype) => attend(device, { dtype }, { tokens: 45, queries: 1 })),
  },
  {
    name: 'long row',
    kernels: ['kv_attend_merge'],
    run: (device) => attend(device, { kvHeads: 1, headDim: 128 }, { tokens: 600, queries: 1 }),
  },
  {
    name: 'prefill attention',
    kernels: ['kv_attend_matrix'],
    run: (device) =>
      (['f16', 'q4'] as const).flatMap((dtype) =>
        attend(device, { dtype }, { tokens: 45, queries: 11 }),
      ),
  },
  {
    name: 'window and sinks',
    kernels: ['kv_attend_stream', 'kv_attend_matrix'],
    run: (device) =>
      [1, 3, 9].flatMap((queries) =>
        attend(device, { window: 20, sinks: 3 }, { tokens: 70, queries }),
      ),
  },
  {
    name: 'rotated cache',
    kernels: ['kv_turn_queries', 'kv_turn_results'],
    run: (device) =>
      attend(device, { dtype: 'q4', rotate: true, exactTokens: 8 }, { tokens: 45, queries: 3 }),
  },
  {
    name: 'odd head size',
    kernels: ['kv_attend_tile'],
    run: (device) => attend(device, { headDim: 20 }, { tokens: 45, queries: 3 }),
  },
  {
    name: 'latent attention',
    kernels: ['kv_attend_matrix'],
    run(device) {
      using cache = latentCache(device, 45);
      const latent = sample(4, 1, 1, 4, LATENT.kvLoraRank);
      const rope = sample(5, 1, 1, 4, LATENT.ropeHeadDim);
      const sparse = { data: Int32Array.of(40, 3, 17, -1), shape: [1, 1, 4] };
      return [undefined, sparse].flatMap((indices) =>
        take(cache.attend(latent, rope, { scale: 0.1, indices })),
      );
    },
  },
];

export const KERNEL_CHECKS: KernelCheck[] = [
  ...MOVES.map((check) => ({ ...check, tolerance: 0 })),
  ...ATTENTION.map((check) => ({ ...check, tolerance: ATTENTION_TOLERANCE })),
  {
    name: 'top-k selection',
    kernels: ['kv_topk_score', 'kv_topk_choose', 'kv_topk_order'],
    tolerance: 0,
    run(device: Device): number[] {
      using cache = latentCache(device, 90);
      const queries = coarseSample(4, 1, 2, 4, LATENT.dsa.headDim);
      return take(cache.selectTopK(queries, coarseSample(5, 1, 2, 4), 40));
    },
  },
];

/** What is wrong with `device`'s answer, or `undefined` if it is that of `reference`. */
export function faultOf(check: KernelCheck, device: Device, reference: Device): string | undefined {
  try {
    const expected = check.run(reference);
    const actual = check.run(device);
    // Written so that NaN is a difference.
    const at = expected.findIndex((value, i) => !(Math.abs(actual[i] - value) <= check.tolerance));
    return at < 0 ? undefined : `value ${at} is ${actual[at]}, not ${expected[at]}`;
  } catch (error) {
    return messageOf(error);
  }
}
