import { MLACache } from 'metal-kv';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { chunks, range } from '../support/lists';
import { seeded } from '../support/random';
import { attendHead, dot, stored } from '../support/reference';
import { maxError, randomInput, take, wholeInput, zeros } from '../support/values';

const SMALL = { kvLoraRank: 2, ropeHeadDim: 1, dsa: { headDim: 3 } };

describeBackends('MLACache', (open) => {
  test.each([
    { kvLoraRank: 512, ropeHeadDim: 64, heads: 16, tokens: 70, count: 1, dtype: 'f32' },
    { kvLoraRank: 512, ropeHeadDim: 64, heads: 3, tokens: 40, count: 9, dtype: 'f16' },
    { kvLoraRank: 37, ropeHeadDim: 5, heads: 3, tokens: 600, count: 2, dtype: 'bf16' },
  ])(
    'compressed attention equals expanded attention for %j',
    ({ heads, tokens, count, ...geometry }) => {
      const { kvLoraRank: rank, ropeHeadDim, dtype } = geometry;
      const headDim = 8;
      const scale = (headDim + ropeHeadDim) ** -0.5;
      const random = seeded(rank);
      const matrix = (rows, columns, size = 1) =>
        chunks(
          randomInput([rows, columns], random).data.map((x) => x * size),
          columns,
        );
      const times = (rows, vector) => rows.map((row) => dot(row, vector));
      const [latents, ropes] = [rank, ropeHeadDim].map((dim) =>
        matrix(tokens, dim).map((row) => stored(row, dtype)),
      );
      const [upKey, upValue] = [0, 1].map(() =>
        range(0, heads).map(() => matrix(headDim, rank, rank ** -0.5)),
      );
      const [queries, queryRopes] = [headDim, ropeHeadDim].map((dim) => matrix(count * heads, dim));

      using cache = new MLACache(open(), geometry);
      cache.append(Float32Array.from(latents.flat()), Float32Array.from(ropes.flat()));
      const absorbed = queries.flatMap((query, i) =>
        range(0, rank).map((r) =>
          dot(
            query,
            upKey[i % heads].map((row) => row[r]),
          ),
        ),
      );
      const out = cache.attend(
        { data: absorbed, shape: [1, count, heads, rank] },
        { data: queryRopes.flat(), shape: [1, count, heads, ropeHeadDim] },
        { scale },
      );
      const actual = chunks(take(out), rank).flatMap((latent, i) =>
        times(upValue[i % heads], latent),
      );

      const expected = queries.flatMap((query, i) => {
        const seen = latents.slice(0, tokens - count + 1 + Math.floor(i / heads));
        const keys = seen.map((latent, at) => [...times(upKey[i % heads], latent), ...ropes[at]]);
        const values = seen.map((latent) => times(upValue[i % heads], latent));
        return attendHead([...query, ...queryRopes[i]], keys, values, { scale });
      });
      expect(maxError(actual, expected)).toBeLessThan(1e-4);
    },
  );

  // Small integers score exactly, and tie often.
  test.each([
    { lengths: [9, 2, 0], count: 4, k: 5, dtype: 'f32' },
    { lengths: [300, 70], count: 2, k: 64, dtype: 'f16' },
    { lengths: [2500], count: 1, k: 2048, dtype: 'bf16' },
  ])('top-k selection and sparse attention for %j', ({ lengths, count, k, dtype }) => {
    const random = seeded(k);
    const [batch, heads, width] = [lengths.length, 2, Math.max(...lengths)];
    const integers = (...shape) => wholeInput(shape, random, 3);
    const inputs = [2, 1, 3].map((dim) => integers(batch, width, dim));
    using cache = new MLACache(open(), { ...SMALL, dtype });
    cache.preparePrefill({ lengths });
    cache.append(...inputs);
    cache.finalizePrefill();
    const [latents, ropes, indexKeys] = inputs.map(({ data, shape }) =>
      chunks(chunks(data, shape[2]), width),
    );
    const [indexQueries, queryLatent, queryRope] = [3, 2, 1].map((dim) =>
      integers(batch, count, heads, dim),
    );
    const weights = integers(batch, count, heads);
    const vector = ({ data, shape }, query, head) => chunks(data, shape[3])[query * heads + head];

    const best = range(0, batch * count).map((query) => {
      const row = Math.floor(query / count);
      const scoreOf = (key) =>
        range(0, heads).reduce(
          (sum, h) =>
            sum +
            weights.data[query * heads + h] * Math.max(0, dot(vector(indexQueries, query, h), key)),
          0,
        );
      const scores = indexKeys[row]
        .slice(0, Math.max(0, lengths[row] - count + 1 + (query % count)))
        .map(scoreOf);
      return range(0, scores.length)
        .sort((a, b) => scores[b] - scores[a] || a - b)
        .slice(0, k);
    });
    using indices = cache.selectTopK(indexQueries, weights, k);
    expect(cache.selectTopK(indexQueries, weights, k, { out: indices })).toBe(indices);
    const padded = best.flatMap((picks) => [...picks, ...new Array(k - picks.length).fill(-1)]);
    expect([indices.dtype, indices.shape]).toEqual(['i32', [batch, count, k]]);
    expect(Array.from(indices.toFloat32Array())).toEqual(padded);

    const expected = best.flatMap((picks, query) =>
      range(0, heads).flatMap((h) => {
        if (picks.length === 0) return [0, 0];
        const row = Math.floor(query / count);
        const keys = picks.map((at) => [...latents[row][at], ...ropes[row][at]]);
        const own = [...vector(queryLatent, query, h), ...vector(queryRope, query, h)];
        return attendHead(
          own,
          keys,
          picks.map((at) => latents[row][at]),
          { scale: 0.2 },
        );
      }),
    );
    for (const given of [indices, { data: padded, shape: indices.shape }]) {
      const out = cache.attend(queryLatent, queryRope, { scale: 0.2, indices: given });
      expect(maxError(take(out), expected)).toBeLessThan(1e-4);
    }
  });

  test('indices cannot look ahead, and a query that sees nothing gives zeros', () => {
    using cache = new MLACache(open(), { kvLoraRank: 1, ropeHeadDim: 1 });
    cache.append(Float32Array.of(10, 20, 30), new Float32Array(3));
    const attend = (data) =>
      cache.attend(zeros(1, 2, 1, 1), zeros(1, 2, 1, 1), {
        scale: 1,
        indices: { data, shape: [1, 2, 2] },
      });
    expect(take(attend([2, 0, -1, -1]))).toEqual([10, 0]);
    expectError(() => attend([0, 0, 0, 3]), 'ERR_OUT_OF_RANGE', /below 3/);
  });

  test('its planes advance together or not at all', () => {
    using cache = new MLACache(open(), { ...SMALL, maxTokens: 3 });
    using fetched = cache.appendAndFetch(zeros(1, 2, 2), zeros(1, 2, 1), {
      data: range(0, 6),
      shape: [1, 2, 3],
    });
    expect(take(fetched.dsa)).toEqual(range(0, 6));
    expectError(
      () => cache.append(zeros(1, 1, 2), zeros(1, 1, 1)),
      'ERR_INVALID_ARGUMENT',
      /index key/,
    );
    expectError(
      () => cache.append(zeros(1, 1, 2), zeros(1, 1, 1), zeros(1, 2, 3)),
      'ERR_SHAPE_MISMATCH',
      /dsa/,
    );
    expectError(() => cache.append(zeros(1, 2, 2), zeros(1, 2, 1), zeros(1, 2, 3)), 'ERR_CAPACITY');
    expect([cache.offset, cache.byteLength]).toEqual([2, 2 * 6 * 4]);
  });

  test('restoreCompressedState replaces every row, or nothing', () => {
    using cache = new MLACache(open(), { kvLoraRank: 2, ropeHeadDim: 1, maxTokens: 4 });
    cache.append(zeros(1, 4, 2), zeros(1, 4, 1));
    expectError(
      () => cache.restoreCompressedState(zeros(1, 2, 2), zeros(1, 2, 1), null, 3),
      'ERR_SHAPE_MISMATCH',
    );
    expectError(
      () => cache.restoreCompressedState(zeros(1, 5, 2), zeros(1, 5, 1), null, 5),
      'ERR_CAPACITY',
    );
    expect(cache.rowOffsets).toEqual([4]);
    cache.restoreCompressedState({ data: range(0, 4), shape: [2, 1, 2] }, zeros(2, 1, 1), null, 1);
    using fetched = cache.fetch();
    expect([cache.rowOffsets, take(fetched.latent), fetched.dsa]).toEqual([
      [1, 1],
      range(0, 4),
      null,
    ]);
  });

  test('role and DSA decide the signature, and keep caches apart', () => {
    const device = open();
    const plain = { kvLoraRank: 2, ropeHeadDim: 1 };
    using target = new MLACache(device, plain);
    using sparse = new MLACache(device, SMALL);
    using mtp = new MLACache(device, { ...plain, role: 'mtp' });
    expect([target, sparse, mtp].map((cache) => cache.signature())).toEqual([
      'kv:mla:target',
      'kv:mla:target:dsa',
      'kv:mla:mtp',
    ]);
    expect(sparse).toMatchObject({ ...SMALL, role: 'target', dtype: 'f32' });
    expectError(() => target.mergeRows([mtp]), 'ERR_INCOMPATIBLE');
    expectError(
      () => new MLACache(device, { ...SMALL, role: 'mtp' }),
      'ERR_INVALID_ARGUMENT',
      /mtp/,
    );
    expectError(
      () => target.append(zeros(1, 1, 2), zeros(1, 1, 1), zeros(1, 1, 3)),
      'ERR_INVALID_ARGUMENT',
    );
    expectError(() => target.selectTopK(zeros(1, 1, 1, 3), zeros(1, 1, 1), 1), 'ERR_UNSUPPORTED');
  });
});

test('projectedByteLength needs no device, and refuses sizes past the safe integers', () => {
  const geometry = { kvLoraRank: 512, ropeHeadDim: 64, dsa: { headDim: 128 }, dtype: 'bf16' };
  expect(MLACache.projectedByteLength(geometry, 3, 2 ** 30)).toBe(3 * 2 ** 30 * 704 * 2);
  expectError(() => MLACache.projectedByteLength(geometry, 2 ** 20, 2 ** 30), 'ERR_OUT_OF_RANGE');
  expectError(() => MLACache.projectedByteLength(geometry, -1, 1), 'ERR_INVALID_ARGUMENT');
});
