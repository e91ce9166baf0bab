// What keeps a device alive on a real Mac: the watchdog, the working set, and kernels that fail.

import { KVCache, MLACache, PrefixCache } from 'metal-kv';
import { describeSimulated, environmentFor, openBackend, simulator } from '../support/devices';
import { expectError, expectRejection } from '../support/errors';
import { range } from '../support/lists';
import { runNode } from '../support/processes';
import { seeded } from '../support/random';
import { maxError, MiB, randomInput } from '../support/values';
import { appendFromDevice, attendRandom, observe, useStandardGpu } from './harness';
import { expectedAttention, Rig } from './operations';

const random = seeded(1);
const values = (count) => Array.from({ length: count }, () => 2 * random() - 1);

/** Stores `tokens` tokens of one head of 8, and makes the attention of the last `count` of them. */
function attentionOver(rig, tokens, count, heads) {
  const planes = Array(2).fill({ dtype: 'f32', heads: 1, dim: 8 });
  const stored = rig.store(planes, [values(8 * tokens), values(8 * tokens)], { pageTokens: 512 });
  const shape = [1, count, heads, 8];
  const op = {
    planes,
    runs: [{ row: 0, column: 0, count, position: tokens - count, ...stored }],
    queries: [rig.tensor('f32', shape, values(count * heads * 8))],
    out: rig.tensor('f32', shape),
    scale: 1,
  };
  return { op, expected: () => expectedAttention(op, shape) };
}

describeSimulated('the watchdog', (open) => {
  test('meets no command buffer of more than the budget in a long attention', () => {
    // A token costs 128 multiply-adds and 64 bytes, or 640 in all: the budget is 4,096 of them.
    using rig = new Rig(open(), 640 * 4096);
    const { op, expected } = attentionOver(rig, 13000, 1, 8);
    rig.attend(op);
    op.out.read();
    simulator.resetCounters();
    rig.attend(op);
    expect(maxError(op.out.read(), expected())).toBeLessThan(1e-5);
    const { work, peakCommandBuffer, roundTrips } = simulator.counters();
    expect(peakCommandBuffer.multiplyAdds / work.multiplyAdds).toBeLessThan(4500 / 13000);
    expect(roundTrips).toBe(1);
  });

  test('meets none in a prefill of many queries', () => {
    useStandardGpu();
    const budget = 2 ** 19;
    using rig = new Rig(open(), budget);
    const { op, expected } = attentionOver(rig, 256, 256, 4);
    rig.attend(op);
    op.out.read();
    simulator.resetCounters();
    rig.attend(op);
    expect(maxError(op.out.read(), expected())).toBeLessThan(1e-5);
    // Matrices pad a head of 8 values to 32.
    const { work, peakCommandBuffer } = simulator.counters();
    expect(work.matrixMultiplyAdds / 4).toBeGreaterThan(4 * budget);
    expect(peakCommandBuffer.matrixMultiplyAdds / 4).toBeLessThan(budget);
  });

  test('meets none in long writes, fetches and copies', () => {
    // Moving a byte counts for 8.
    const bytes = 2 ** 16;
    using rig = new Rig(open(), 8 * bytes);
    simulator.configure({ watchdogBytes: 4 * bytes });
    const data = range(0, 100_000);
    const [source, copy] = [data, undefined].map((list) =>
      rig.tensor('f32', [1, 12500, 1, 8], list),
    );
    rig.copy(source, copy, 400_000);
    expect(copy.read()).toEqual(data);
    const planes = [{ dtype: 'f32', heads: 1, dim: 8 }];
    expect(rig.store(planes, [data], { pageTokens: 5000 }).tokens[0].flat()).toEqual(data);
  });

  test('meets no threadgroup that walks more than 4,096 tokens, in the least workspace', () => {
    useStandardGpu();
    // Such a device has no room for several partial results of so many heads.
    const device = open({ memoryLimit: 256 * 1024 });
    using rig = new Rig(device);
    const { op, expected } = attentionOver(rig, 9000, 1, 128);
    rig.attend(op);
    const { kernels } = observe(device, () => rig.attend(op));
    expect(maxError(op.out.read(), expected())).toBeLessThan(1e-5);
    // The kernel has two barriers for 16 tokens.
    expect(kernels.kv_attend_matrix.peakThreadgroup.barriers).toBe(4096 / 8);
  });

  test('meets no threadgroup that selects among more than 4,096 tokens', () => {
    const device = open();
    using cache = new MLACache(device, { kvLoraRank: 1, ropeHeadDim: 1, dsa: { headDim: 1 } });
    const scores = Float32Array.from({ length: 13000 }, (_, i) => (i * 7919) % 13000);
    cache.append(scores, scores, scores);
    const one = (shape) => ({ data: Float32Array.of(1), shape });
    const best = new Int32Array(3);
    const { kernels } = observe(device, () => {
      using indices = cache.selectTopK(one([1, 1, 1, 1]), one([1, 1, 1]), 3);
      indices.readInto(best);
    });
    expect(Array.from(best, (position) => scores[position])).toEqual([12999, 12998, 12997]);
    // It reads a candidate of 8 bytes twice at most, and each thread reads its task.
    expect(kernels.kv_topk_choose.peakThreadgroup.deviceBytesRead).toBeLessThan(2 * 8 * 4096);
  });

  test.each(['interactivity', 'timeout'])('is named in its %s error', (watchdogError) => {
    using device = openBackend('metal');
    const cache = new KVCache(device, { kvHeads: 1, headDim: 64 });
    const token = device.tensor(new Float32Array(64), [1, 1, 1, 64]);
    simulator.configure({ watchdogBytes: 1, watchdogError });
    cache.append(token, token);
    expectError(() => device.synchronize(), 'ERR_DEVICE', /ran too long, and the watchdog/);
  });
});

describeSimulated('the working set', (open) => {
  const workingSet = 2 ** 32;
  beforeEach(() => simulator.configure({ recommendedMaxWorkingSetSize: workingSet }));

  /** Leaves `bytes` of it beside what the process holds now. */
  function leave(bytes) {
    simulator.configure({ allocatedByOthers: workingSet - simulator.live().bytes - bytes });
  }

  const tokens = (count) => new Float32Array(count * 1024);
  const cacheOn = (device) => new KVCache(device, { kvHeads: 1, headDim: 1024, dtype: 'f32' });

  test('gives ERR_OUT_OF_MEMORY when others fill it, and the device goes on', () => {
    const device = open();
    using cache = cacheOn(device);
    leave(8 * MiB);
    expect(cache.canStep([2048])).toBe(false);
    expectError(() => cache.append(tokens(2048), tokens(2048)), 'ERR_OUT_OF_MEMORY', /working set/);
    using token = device.tensor(tokens(1), [1, 1, 1, 1024]);
    cache.append(token, token);
    device.synchronize();
    simulator.configure({ allocatedByOthers: 0 });
    expect(cache.canStep([2048])).toBe(true);
  });

  test('keeps queued work for later when others pass it', () => {
    const device = open();
    using cache = cacheOn(device);
    using token = device.tensor(tokens(1).fill(3), [1, 1, 1, 1024]);
    cache.append(token, token);
    using out = cache.attend(token);
    leave(-MiB);
    expectError(() => out.toFloat32Array(), 'ERR_OUT_OF_MEMORY', /working set/);
    leave(MiB);
    expect(out.toFloat32Array()).toEqual(tokens(1).fill(3));
  });

  test('refuses work that needs no new buffer when others pass it, and the device goes on', () => {
    const device = open();
    using cache = cacheOn(device);
    using token = device.tensor(tokens(1), [1, 1, 1, 1024]);
    cache.append(token, token);
    using out = cache.attend(token);
    device.synchronize();
    leave(-MiB);
    expect(cache.canStep([1])).toBe(false);
    for (const call of [
      () => cache.beginStep({ lengths: [1] }),
      () => cache.append(token, token),
      () => cache.attend(token, { out }),
    ]) {
      expectError(call, 'ERR_OUT_OF_MEMORY', /working set/);
    }
    leave(8 * MiB);
    cache.append(token, token);
    expect(cache.offset).toBe(2);
  });

  test('evicts prefixes when others pass it, though no buffer is needed', async () => {
    const device = open();
    using prefixes = new PrefixCache(device, { maxBytes: 64 * MiB, namespace: 'model' });
    using cache = cacheOn(device);
    using token = device.tensor(tokens(1), [1, 1, 1, 1024]);
    cache.append(token, token);
    using prompt = cacheOn(device);
    prompt.append(tokens(4096), tokens(4096));
    await prefixes.insert(prompt, range(0, 4096));
    prompt.clear();
    device.synchronize();
    leave(-4 * MiB);
    cache.append(token, token);
    device.synchronize();
    expect(device.memory().evictableBytes).toBeLessThan(28 * MiB);
  });

  test('evicts prefixes before it refuses', async () => {
    const device = open();
    using prefixes = new PrefixCache(device, { maxBytes: 64 * MiB, namespace: 'model' });
    using cache = cacheOn(device);
    cache.append(tokens(2048), tokens(2048));
    await prefixes.insert(cache, range(0, 2048));
    cache.clear();
    leave(4 * MiB);
    cache.append(tokens(1024), tokens(1024));
    expect(device.memory().evictableBytes).toBeLessThan(16 * MiB);
  });
});

describeSimulated('residency', (open) => {
  beforeEach(useStandardGpu);

  test.each([
    [{}, true],
    [{ macOS: 14 }, false],
    [{ gpuFamily: 5 }, false],
    [{ nilFrom: 'newResidencySet' }, false],
  ])('with %j is %s for as long as a slab lives', (settings, isResident) => {
    simulator.configure(settings);
    const device = open();
    const before = [simulator.live().residentBytes, device.memory().reservedBytes];
    const tensor = device.tensor([1], [1]);
    const slabBytes = device.memory().reservedBytes - before[1];
    expect(simulator.live().residentBytes - before[0]).toBe(isResident ? slabBytes : 0);
    tensor.dispose();
    device.releaseIdleMemory();
    expect(simulator.live().residentBytes).toBe(before[0]);
  });
});

describeSimulated('warming up', (open) => {
  /** Checks that all pipelines are built during `warmUp`, on another thread, and none in `use`. */
  async function expectWarm(cache, use) {
    simulator.resetCounters();
    await cache.warmUp({ queryHeads: 8 });
    const { built } = simulator.counters();
    expect(built.length).toBeGreaterThan(0);
    expect(built.filter(({ onJsThread }) => onJsThread)).toEqual([]);
    expect(observe(cache.device, use)).toMatchObject({ pipelines: 0, roundTrips: 1 });
  }

  test.each([{}, { rotate: true, exactTokens: 8 }])(
    'builds all that q8 with %j needs',
    async (more) => {
      using cache = new KVCache(open(), { kvHeads: 2, headDim: 64, dtype: 'q8', ...more });
      await expectWarm(cache, () => {
        appendFromDevice(cache.device, cache, Array(2).fill(randomInput([1, 130, 2, 64], random)));
        for (const count of [1, 2, 3, 9])
          cache.attend(randomInput([1, count, 8, 64], random)).dispose();
      });
    },
  );

  test('builds all that sparse latent attention needs', async () => {
    using cache = new MLACache(open(), { kvLoraRank: 8, ropeHeadDim: 8, dsa: { headDim: 8 } });
    const [token, queries] = [
      [1, 9, 8],
      [1, 1, 8, 8],
    ].map((shape) => randomInput(shape, random));
    await expectWarm(cache, () => {
      cache.append(token, token, token);
      using indices = cache.selectTopK(queries, randomInput([1, 1, 8], random), 4);
      cache.attend(queries, queries, { scale: 1, indices }).dispose();
    });
  });

  test.each(['cpu', 'metal'])(
    'on %s refuses heads that do not fit, and outlasts the device',
    async (backend) => {
      const device = open({}, backend);
      const cache = new KVCache(device, { kvHeads: 2, headDim: 8 });
      await expectRejection(cache.warmUp({ queryHeads: 3 }), 'ERR_SHAPE_MISMATCH');
      const warming = cache.warmUp({ queryHeads: 2 });
      device.dispose();
      await expect(warming).resolves.toBeUndefined();
    },
  );
});

describeSimulated('a fast kernel that is unfit', (open) => {
  const shape = { lengths: [40], kvHeads: 1, heads: 2, headDim: 64, dtype: 'q4' };

  test.each([
    [{ wrongKernel: 'stream.*FirstType=5' }, 1],
    [{ pipelineError: 'out of registers', failingKernel: 'stream|matrix' }, 1],
    [{ matrices: 'wrong' }, 9],
    [{ matrices: 'absent' }, 9],
  ])('by %j never serves %i queries', (settings, queries) => {
    const expected = attendRandom(open({}, 'cpu'), { ...shape, queries });
    simulator.configure(settings);
    expect(maxError(attendRandom(open(), { ...shape, queries }), expected)).toBeLessThan(1e-5);
  });

  test('is warned of by warmUp', () => {
    const program = `
      const { KVCache, openDevice } = require('metal-kv');
      process.on('warning', ({ code }) => console.log(code));
      new KVCache(openDevice(), { kvHeads: 1, headDim: 8 }).warmUp({ queryHeads: 1 });`;
    const env = { ...environmentFor('metal'), METAL_SIM: '{"matrices": "wrong"}' };
    expect(runNode(['-e', program], { env }).stdout).toBe('METAL_KV_FALLBACK\n');
  });

  test('is warned of once', () => {
    const program = `
      const { KVCache, openDevice } = require('metal-kv');
      process.on('warning', ({ code, message }) => console.log(code, message));
      const device = openDevice();
      for (const dtype of ['f16', 'f32']) {
        const cache = new KVCache(device, { kvHeads: 1, headDim: 8, dtype });
        const tokens = { data: new Float32Array(72), shape: [1, 9, 1, 8] };
        cache.append(tokens, tokens);
        cache.attend(tokens);
      }`;
    const env = { ...environmentFor('metal'), METAL_SIM: '{"matrices": "wrong"}' };
    expect(runNode(['-e', program], { env }).stdout).toMatch(
      /^METAL_KV_FALLBACK .* cannot use kv_attend_matrix, .*: it gave \S+ where \S+ is right\n$/,
    );
  });
});

describeSimulated("a real GPU's limits", (open) => {
  /** The kernels of a sparse latent attention. */
  function kernelsOfLatents(device) {
    using cache = new MLACache(device, { kvLoraRank: 512, ropeHeadDim: 64, dsa: { headDim: 8 } });
    const input = (...shape) => randomInput([1, 1, ...shape], random);
    cache.append(input(512), input(64), input(8));
    return observe(device, () => {
      cache.selectTopK(input(64, 8), input(64), 1).dispose();
      cache.attend(input(2, 512), input(2, 64), { scale: 1 }).dispose();
    }).kernels;
  }

  test('are met by the probe, which merges the parts of a row, in the least memory', () => {
    useStandardGpu();
    simulator.resetCounters();
    open({ memoryLimit: 64 * 1024 });
    expect(Object.keys(simulator.counters().kernels)).toContain('kv_attend_merge');
  });

  test('leave the matrix kernel its 288 threads, where a pipeline may have 384', () => {
    useStandardGpu();
    simulator.configure({ maxThreadsPerPipeline: 384 });
    expect(Object.keys(kernelsOfLatents(open()))).toContain('kv_attend_matrix');
  });

  test('hold the kernels that have no fallback, though shader validation doubles their memory', () => {
    simulator.configure({ matrices: 'absent' });
    const kernels = kernelsOfLatents(open());
    for (const name of ['kv_attend_tile', 'kv_topk_score', 'kv_topk_choose']) {
      expect(2 * kernels[name].threadgroupMemory).toBeLessThanOrEqual(32768);
    }
  });
});
