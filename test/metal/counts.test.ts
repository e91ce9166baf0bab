// What stands in for timing the GPU: counts of commands, threadgroups and loads.

import { KVCache, MLACache } from 'metal-kv';
import { loadsWithin } from '../metal-sim/simulator';
import { describeSimulated, simulator } from '../support/devices';
import { declaredKernels } from '../support/kernels';
import { range } from '../support/lists';
import { seeded } from '../support/random';
import { randomInput } from '../support/values';
import { appendFromDevice, filledCache, observe, useStandardGpu, warmUp } from './harness';

const random = seeded(7);

beforeEach(useStandardGpu);

function tensorOf(device, shape) {
  return device.tensor(randomInput(shape, random).data, shape);
}

function traceAttend(device, cache, queries, heads) {
  warmUp(cache, heads);
  using input = tensorOf(device, [cache.batchSize, queries, heads, cache.headDim]);
  return tracePages(device, () => cache.attend(input).dispose());
}

/** What one attend did, and its loads from pages. */
function tracePages(device, attend) {
  const seen = observe(device, attend, { trace: true });
  // The buffer of the queries takes slot 0.
  const pages = seen.loads.filter(({ arguments: [name] }) => /^slot[1-9]/.test(name));
  const total = (field) => pages.reduce((sum, loads) => sum + field(loads), 0);
  return { ...seen, pages, total, pageBytes: total((loads) => loads.bytes) };
}

describeSimulated('a decode step', (open) => {
  test.each([32, 100])('of %i layers waits once, and allocates nothing', (depth) => {
    const device = open();
    const options = { kvHeads: 2, headDim: 16 };
    const layers = Array.from({ length: depth }, () => new KVCache(device, options));
    for (const layer of layers) layer.initialize(1, 256);
    for (const layer of layers)
      layer.append(new Float32Array(126 * 32), new Float32Array(126 * 32));
    using token = tensorOf(device, [1, 1, 2, 16]);
    using queries = tensorOf(device, [1, 1, 4, 16]);
    using out = tensorOf(device, [1, 1, 4, 16]);
    warmUp(layers[0], 4);

    // The third step begins a new page.
    for (let step = 0; step < 3; step++) {
      const seen = observe(device, () => {
        for (const layer of layers) {
          layer.append(token, token);
          layer.attend(queries, { out });
        }
      });
      // The GPU can begin after every 32 dispatches.
      const commits = Math.ceil((3 * depth) / 32);
      expect(seen).toMatchObject({ commits, roundTrips: 1, blits: 0, buffersAllocated: 0 });
      expect(seen.dispatches).toBe(3 * depth);
    }
    for (const layer of layers) layer.dispose();
  });

  test.each([
    [[10], 2],
    [[700], 3],
    [[700, 0, 3, 5000], 3],
  ])('over rows of %j takes %i dispatches a layer', (lengths, dispatches) => {
    const device = open();
    using cache = filledCache(
      device,
      { kvHeads: 1, headDim: 32, dtype: 'q8', groupSize: 32 },
      lengths,
    );
    using token = tensorOf(device, [lengths.length, 1, 1, 32]);
    warmUp(cache, 1);
    const seen = observe(device, () => {
      cache.append(token, token);
      cache.attend(token).dispose();
    });
    expect(seen).toMatchObject({ commandBuffers: 1, dispatches, blits: 0 });
  });

  test.each([1, 2, 3, 4, 5, 6, 7, 8, 16])('loads each byte once for %i heads a group', (group) => {
    const device = open();
    using cache = filledCache(device, { kvHeads: 2, headDim: 128 }, [300, 45]);
    const { pageBytes, total } = traceAttend(device, cache, 1, 2 * group);
    expect(pageBytes).toBe(cache.byteLength);
    expect(total((loads) => loads.distinctBytes)).toBe(cache.byteLength);
  });

  test.each([
    { headDim: 64, dtype: 'bf16' },
    { headDim: 80, dtype: 'f32' },
    { headDim: 256, dtype: 'f32' },
    { headDim: 256, dtype: 'f16' },
    { headDim: 192, valueDim: 128 },
    { headDim: 128, dtype: 'q8', valueDtype: 'q4' },
  ])('loads each byte once for %j', (options) => {
    const device = open();
    using cache = filledCache(device, { kvHeads: 2, ...options }, [200]);
    expect(traceAttend(device, cache, 1, 16).pageBytes).toBe(cache.byteLength);
  });

  test('loads each token once, as codes or exact, and turns its vectors once each way', () => {
    const device = open();
    const options = { kvHeads: 1, headDim: 128, dtype: 'q4', rotate: true, exactTokens: 32 };
    using cache = filledCache(device, options, [300]);
    const { pageBytes, dispatches, kernels } = traceAttend(device, cache, 1, 4);
    // A token has 64 bytes of codes and 8 of scales in each plane, or 256 of f16.
    expect(pageBytes).toBe(2 * (268 * 72 + 32 * 256));
    expect([dispatches, kernels.kv_attend_stream.dispatches]).toEqual([5, 2]);
  });

  test('loads only the window and the sinks', () => {
    const device = open();
    using cache = filledCache(device, { kvHeads: 1, headDim: 128, window: 100, sinks: 4 }, [500]);
    expect(traceAttend(device, cache, 1, 4).pageBytes).toBe(104 * cache.bytesPerToken());
  });

  test.each([
    ['f16', 128, 16],
    ['bf16', 256, 16],
    ['f32', 128, 32],
    ['q8', 128, 8],
    ['q4', 128, 4],
  ])('loads %s heads of %i in runs of 16 bytes a lane', (dtype, headDim, bits) => {
    const device = open();
    using cache = filledCache(device, { kvHeads: 1, headDim, dtype }, [160]);
    const { total } = traceAttend(device, cache, 1, 4);
    const bytes = (2 * 160 * headDim * bits) / 8;
    expect(total((loads) => loads.bytesByWidth[16])).toBe(bytes);
    if (bits > 8) expect(total((loads) => loads.contiguousSimdLoads)).toBe(bytes / 16 / 32);
  });

  test.each(['q8', 'q4'])('loads one scale for each 16 bytes of %s that a lane loads', (dtype) => {
    const device = open();
    using cache = filledCache(device, { kvHeads: 1, headDim: 128, dtype }, [160]);
    const { pages } = traceAttend(device, cache, 1, 4);
    const { laneLoads, laneBytes } = loadsWithin(pages, () => true);
    expect(laneBytes).toBe((laneLoads / 2) * (16 + 4));
  });

  /** What 2,048 more tokens of four KV heads add to the work of the same threadgroups. */
  function workOfMoreTokens(dtype, headDim) {
    const device = open({ pageTokens: 4096 });
    const [fewer, more] = [2048, 4096].map((tokens) => {
      using cache = filledCache(device, { kvHeads: 4, headDim, dtype, groupSize: 32 }, [tokens]);
      return traceAttend(device, cache, 1, 4).kernels.kv_attend_stream;
    });
    expect(more.threadgroups).toBe(fewer.threadgroups);
    return (name) => more.work[name] - fewer.work[name];
  }

  test('has no 64-bit arithmetic in its loop, and no idle multiply-adds at one head a group', () => {
    const added = workOfMoreTokens('f16', 32);
    expect(added('wideOperations')).toBe(0);
    // The rest are the softmax's.
    expect(added('multiplyAdds') / (4 * 2048 * 2 * 32)).toBeLessThan(1.3);
  });

  test.each([8, 2, 1])('of 4,096 tokens and %i KV heads has 64 threadgroups or more', (kvHeads) => {
    const device = open();
    using cache = filledCache(device, { kvHeads, headDim: 8 }, [4096]);
    using queries = tensorOf(device, [1, 1, 4 * kvHeads, 8]);
    const { kernels } = observe(device, () => cache.attend(queries).dispose());
    expect(kernels.kv_attend_stream.threadgroups).toBeGreaterThanOrEqual(64);
  });

  test.each([
    ['Apple M1', 512],
    ['Apple M2 Pro', 1024],
    ['Apple M3 Max', 2048],
  ])('of 4,096 tokens and 8 KV heads has on %s %i SIMD groups', (name, simdgroups) => {
    simulator.configure({ name });
    const device = open();
    using cache = filledCache(device, { kvHeads: 8, headDim: 8 }, [4096]);
    using queries = tensorOf(device, [1, 1, 32, 8]);
    warmUp(cache, 32);
    const { kernels } = observe(device, () => cache.attend(queries).dispose());
    expect(kernels.kv_attend_stream.simdgroups).toBe(simdgroups);
  });

  test('loads the prefix of 16 rows twice, where they have 4 heads a group', () => {
    const device = open();
    using cache = filledCache(device, { kvHeads: 1, headDim: 8 }, [4096]);
    cache.selectRows(Array(16).fill(0));
    cache.append(new Float32Array(16 * 8), new Float32Array(16 * 8));
    expect(traceAttend(device, cache, 1, 4).pageBytes).toBe(
      (2 * 4096 + 16) * cache.bytesPerToken(),
    );
  });

  test('loads each level of nested prefixes once', () => {
    const device = open();
    using cache = filledCache(device, { kvHeads: 1, headDim: 8 }, [1024]);
    for (const tokens of [1024, 1024, 1]) {
      cache.selectRows(range(0, 2 * cache.batchSize).map((row) => row >> 1));
      cache.append(...Array(2).fill(randomInput([cache.batchSize, tokens, 1, 8], random)));
    }
    expect(traceAttend(device, cache, 1, 4).pageBytes).toBe(
      ((1 + 2 + 4) * 1024 + 8) * cache.bytesPerToken(),
    );
  });
});

describeSimulated('a few queries a row', (open) => {
  /** Counts one packed step. */
  function traceStep(device, cache, step, heads) {
    warmUp(cache, heads);
    using open = cache.beginStep(step);
    using token = tensorOf(device, [1, open.tokens, 1, cache.headDim]);
    cache.append(token, token);
    using queries = tensorOf(device, [1, open.tokens, heads, cache.headDim]);
    return tracePages(device, () => cache.attend(queries).dispose());
  }

  test.each([
    [{ lengths: [2] }, 4],
    [{ lengths: [8] }, 1],
    [{ lengths: [3] }, 4],
    [{ lengths: [8] }, 4],
    [{ lengths: [4], parents: [[-1, 0, 0, -1]] }, 2],
    [{ lengths: [7], parents: [[-1, 0, 0, 1, 1, 2, 2]] }, 4],
    [{ lengths: [16], parents: [range(0, 16).map((node) => (node - 1) >> 1)] }, 2],
  ])('as %j with %i heads stream each byte once', (step, heads) => {
    const device = open();
    using cache = filledCache(device, { kvHeads: 1, headDim: 128 }, [100]);
    const { kernels, pageBytes, total } = traceStep(device, cache, step, heads);
    const bytes = (100 + step.lengths[0]) * cache.bytesPerToken();
    expect(Object.keys(kernels).sort()).toEqual(['kv_attend_merge', 'kv_attend_stream']);
    expect([pageBytes, total((loads) => loads.bytesByWidth[16])]).toEqual([bytes, bytes]);
    expect(bytes / total((loads) => loads.runs)).toBeGreaterThanOrEqual(128);
  });

  test.each([
    [{ headDim: 128, dtype: 'q4' }, 4, 'kv_attend_stream'],
    [{ headDim: 64, dtype: 'q8' }, 4, 'kv_attend_stream'],
    [{ headDim: 128, dtype: 'f32' }, 4, 'kv_attend_stream'],
    [{ headDim: 256 }, 2, 'kv_attend_stream'],
    // So many long queries do not fit threadgroup memory.
    [{ headDim: 256 }, 4, 'kv_attend_matrix'],
  ])('as 8 over %j with %i heads load each byte once in %s', (options, heads, kernel) => {
    const device = open();
    using cache = filledCache(device, { kvHeads: 1, ...options }, [40]);
    const { kernels, pageBytes } = traceAttend(device, cache, 8, heads);
    expect([Object.keys(kernels), pageBytes]).toEqual([[kernel], cache.byteLength]);
  });

  test('load a prefix once for all the trees that grow from it', () => {
    const device = open();
    using cache = filledCache(device, { kvHeads: 1, headDim: 8 }, [1024]);
    cache.selectRows([0, 0, 0]);
    const step = { lengths: [4, 4, 4], parents: Array(3).fill([-1, 0, 0, 1]) };
    expect(traceStep(device, cache, step, 2).pageBytes).toBe((1024 + 12) * cache.bytesPerToken());
  });

  test('get a kernel by their number, in a mixed step', () => {
    const device = open();
    using cache = filledCache(device, { kvHeads: 1, headDim: 16 }, [9, 9, 9, 9]);
    const { kernels } = traceStep(device, cache, { lengths: [1, 24, 2, 1] }, 4);
    expect(kernels).toEqual({
      kv_attend_stream: expect.objectContaining({ dispatches: 2, threadgroups: 3 }),
      kv_attend_matrix: expect.objectContaining({ dispatches: 1, threadgroups: 3 }),
    });
  });
});

describeSimulated('prefill', (open) => {
  /** `products` are the multiply-adds that attention is made of, over `tokens` in all its tasks. */
  function expectInMatrices({ kernels }, products, tokens) {
    const { work } = kernels.kv_attend_matrix;
    expect(work.matrixMultiplyAdds).toBe(products);
    expect(work.multiplyAdds).toBeLessThan(products / 8);
    expect(work.threadgroupBytesRead / products).toBeLessThan(0.5);
    expect(work.barriers).toBe((4 * tokens) / 32);
  }

  /** What all lanes together loaded of the queries, whose buffer takes slot 0. */
  function queryBytes({ loads }) {
    const queries = loads.filter(({ arguments: [name] }) => name === 'slot0');
    return loadsWithin(queries, () => true).laneBytes;
  }

  test.each([
    ['f16', 128],
    ['f32', 64],
    ['q4', 128],
  ])('of %s heads of %i does both products in matrices', (dtype, headDim) => {
    const device = open();
    using cache = filledCache(device, { kvHeads: 1, headDim, dtype }, [64]);
    const seen = traceAttend(device, cache, 16, 2);
    expectInMatrices(seen, 32 * 64 * 2 * headDim, 64);
    expect(queryBytes(seen)).toBe(32 * headDim * 4);
  });

  test('of MLA with many heads does both products in matrices', () => {
    const device = open();
    using cache = new MLACache(device, { kvLoraRank: 512, ropeHeadDim: 64 });
    cache.append(randomInput([1, 32, 512], random), randomInput([1, 32, 64], random));
    using latent = tensorOf(device, [1, 1, 32, 512]);
    using rope = tensorOf(device, [1, 1, 32, 64]);
    const attend = () => cache.attend(latent, rope, { scale: 0.1 }).dispose();
    attend();
    const seen = observe(device, attend, { trace: true });
    // A threadgroup has 16 of the heads.
    expectInMatrices(seen, 32 * 32 * (576 + 512), 2 * 32);
    expect(queryBytes(seen)).toBe(32 * 576 * 4);
  });

  test('loads a token once for each tile of queries that sees it', () => {
    const device = open();
    using cache = filledCache(device, { kvHeads: 2, headDim: 64 }, [128]);
    // With 4 heads a group, a tile has 8 queries. The 16 tiles see 8, 16, ... 128 tokens.
    const tokens = (8 * 16 * 17) / 2;
    expect(traceAttend(device, cache, 128, 8).pageBytes).toBe(tokens * cache.bytesPerToken());
  });

  test('loads no more for a padded batch than for its rows alone', () => {
    const device = open();
    const attendedBytes = (lengths, leftPadding, columns) => {
      using cache = new KVCache(device, { kvHeads: 1, headDim: 64 });
      using input = tensorOf(device, [lengths.length, columns, 1, 64]);
      warmUp(cache, 1);
      cache.preparePrefill({ lengths, leftPadding });
      const step = () => {
        cache.append(input, input);
        cache.attend(input).dispose();
      };
      const { loads } = observe(device, step, { trace: true });
      const data = loads.filter(({ arguments: names }) => /^slot/.test(names[0]));
      return data.reduce((sum, { bytes }) => sum + bytes, 0);
    };
    const alone = attendedBytes([60], [0], 60) + attendedBytes([5], [0], 5);
    expect(alone).toBeGreaterThan(0);
    expect(attendedBytes([60, 5], [0, 40], 60)).toBe(alone);
  });
});

describeSimulated('the public API', (open) => {
  test('reaches every kernel, and the blit', () => {
    const device = open();
    const token = (columns) => Array(2).fill(randomInput([1, columns, 1, 8], random));
    const options = { kvHeads: 1, headDim: 8 };

    const { kernels, blits } = observe(device, () => {
      open().dispose();

      using cache = new KVCache(device, options);
      appendFromDevice(device, cache, token(200));
      cache.attend(token(1)[0]).dispose();
      cache.attend(token(9)[0]).dispose();
      for (const tensor of [cache.fetch()].flatMap(({ keys, values }) => [keys, values])) {
        tensor.dispose();
      }

      using halves = device.tensor(new Float32Array(9), [9], 'f16');
      cache.store({ key: halves, value: halves, position: 0 });
      cache.store({ key: halves, value: halves, valueOffset: 2, position: 0 });

      using padded = new KVCache(device, options);
      padded.preparePrefill({ lengths: [2], leftPadding: [1] });
      appendFromDevice(device, padded, token(3));

      using ring = new KVCache(device, { ...options, window: 4, contiguous: true });
      appendFromDevice(device, ring, token(3));

      using rotated = new KVCache(device, { kvHeads: 1, headDim: 64, dtype: 'q4', rotate: true });
      appendFromDevice(device, rotated, Array(2).fill(randomInput([1, 2, 1, 64], random)));
      for (const each of [cache, rotated]) each.discard(0, 1, { rope: { frequencies: [1] } });
      rotated.fetch()[Symbol.dispose]();
      rotated.attend(randomInput([1, 1, 1, 64], random)).dispose();

      using sparse = new MLACache(device, { kvLoraRank: 1, ropeHeadDim: 1, dsa: { headDim: 8 } });
      sparse.append(new Float32Array(5), new Float32Array(5), new Float32Array(40));
      const one = randomInput([1, 1, 1, 1], random);
      sparse.attend(one, one, { scale: 1 }).dispose();
      sparse.selectTopK(token(1)[0], randomInput([1, 1, 1], random), 2).dispose();
    });

    expect(Object.keys(kernels).sort()).toEqual(declaredKernels().sort());
    expect(blits).toBeGreaterThan(0);
  });
});
