// The check that a device passes before it is used. Shaders are compiled on the user's machine, by
// a compiler and for a GPU that they may never have met.

import { Page, PageShape } from '../memory/page';
import { MetalKVError } from '../util/errors';
import type { Context } from './context';
import { Plane } from './dtype';
import type { Dense } from './packet';

/** Enough for Metal to split the row, and to merge the parts. */
const TOKENS = 70;
/** So that all fits the smallest buffer, of 16 KiB. */
const DIM = 8;

/** Multiples of 1/8 in [-1, 1], which f16 holds exactly. */
function pattern(length: number, step: number): Float32Array {
  return Float32Array.from({ length }, (_, i) => (((i * step) % 17) - 8) / 8);
}

/** Stores, fetches and attends a few tokens. Throws `ERR_DEVICE` if an answer is wrong. */
export function probe({ driver, pool, name }: Context): void {
  const planes = [new Plane('keys', 'f16', 1, DIM), new Plane('values', 'f16', 1, DIM)];
  const shape = new PageShape(planes, TOKENS);
  const inputs = [pattern(TOKENS * DIM, 5), pattern(TOKENS * DIM, 7), pattern(DIM, 3)];
  const [keys, values, query] = inputs;
  const expected = Float32Array.of(...keys, ...values, ...attention(query, keys, values));

  // Inputs and then results lie in one block, each as keys, values, and one more token.
  const bytes = expected.byteLength;
  const blocks = [2 * bytes, shape.bytes].flatMap((size) => pool.allocate('tensors', size, 1));
  const [block] = blocks;
  const dense = (half: number, part: number): Dense => ({
    source: block,
    offset: half * bytes + part * keys.byteLength,
    dtype: 'f32',
    layout: 'BTHD',
    rows: 1,
    columns: part < 2 ? TOKENS : 1,
    heads: 1,
    dim: DIM,
  });
  const transfer = (half: number, host: Float32Array) =>
    ({
      ranges: [{ block, offset: half * bytes, bytes }],
      deviceType: 'f32',
      host,
      hostType: 'f32',
    }) as const;
  const extents = [{ page: new Page(blocks[1], shape), slot: 0, start: 0, end: TOKENS }];
  const rows = [{ row: 0, column: 0, extents }];
  const runs = [{ row: 0, column: 0, count: 1, position: TOKENS - 1 }];
  const actual = new Float32Array(expected.length);

  driver.upload(transfer(0, Float32Array.of(...keys, ...values, ...query)));
  driver.write({ planes, tensors: [dense(0, 0), dense(0, 1)], rows });
  driver.fetch({ planes, tensors: [dense(1, 0), dense(1, 1)], rows }, [0]);
  driver.attend({ planes, queries: [dense(0, 2)], out: dense(1, 2), scale: 1 }, { runs, rows });
  driver.download(transfer(1, actual));
  for (const taken of blocks) pool.free(taken);
  pool.releaseAllIdle();

  const wrong = expected.findIndex((value, i) => !(Math.abs(actual[i] - value) < 1e-4));
  if (wrong < 0) return;
  const kernels = wrong < 2 * keys.length ? 'storing and fetching' : 'attention';
  throw new MetalKVError(
    'ERR_DEVICE',
    `${name} failed its probe: ${kernels} gave ${actual[wrong]} where ${expected[wrong]} is right`,
  );
}

function attention(query: Float32Array, keys: Float32Array, values: Float32Array): Float32Array {
  const weights = Array.from({ length: TOKENS }, (_, token) =>
    Math.exp(query.reduce((sum, q, d) => sum + q * keys[token * DIM + d], 0)),
  );
  const total = weights.reduce((sum, weight) => sum + weight);
  return query.map(
    (_, d) => weights.reduce((sum, w, t) => sum + w * values[t * DIM + d], 0) / total,
  );
}
