import { KVCache, ModelCache, RecurrentCache } from 'metal-kv';
import { contextOf } from '../../lib/device/device';
import { BLOCK } from '../../lib/device/tensor';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { MiB, take } from '../support/values';

/** A token is 1 KiB, and a page 32 KiB. */
const GEOMETRY = { kvHeads: 1, headDim: 128, dtype: 'f32' };

function append(cache, tokens, label = 0) {
  const data = new Float32Array(Math.max(1, cache.batchSize) * tokens * 128).fill(label);
  cache.append(data, data);
}

/** Takes all the memory that is left, and returns what gives it back. */
function hog(device) {
  const cache = new KVCache(device, GEOMETRY);
  expectError(() => range(0, 1e4).forEach(() => append(cache, 32)), 'ERR_OUT_OF_MEMORY');
  return cache;
}

describeBackends('memory', (open) => {
  test.each([
    ['a full cache', {}, 1000, 50],
    ['a contiguous cache', { contiguous: true }, 1000, 50],
    ['a ring', { window: 100, sinks: 3 }, 20000, 70],
  ])('after initialize, %s cannot run out', (_, options, bound, maxChunk) => {
    const device = open({ memoryLimit: 4 * MiB });
    using cache = new KVCache(device, { ...GEOMETRY, ...options });
    cache.initialize(2, bound, { maxChunk });
    for (const pass of range(0, 2)) {
      using rival = hog(device);
      const { buffers, reservedBytes } = device.memory();
      for (let step = 0; cache.offset < bound; step++) {
        append(cache, Math.min(bound - cache.offset, step % 3 === pass ? 1 : maxChunk));
      }
      expect(device.memory()).toMatchObject({ buffers, reservedBytes });
      expect([cache.offset, rival.offset > 0]).toEqual([bound, true]);
      cache.reset();
    }
  });

  test('an initialized recurrent cache updates with no memory to spare', () => {
    const device = open({ memoryLimit: 2 * MiB });
    using cache = new RecurrentCache(device, { shapes: [[8192]] });
    cache.initialize(2, 100);
    using rival = hog(device);
    for (const step of range(0, 5)) cache.update([new Float32Array(2 * 8192).fill(step)], 1);
    rival.clear();
    expect(take(cache.fetch().states[0]).at(-1)).toBe(4);
  });

  test('a write to a shared page does not eat into the quota', () => {
    const device = open({ memoryLimit: 2 * MiB });
    using cache = new KVCache(device, GEOMETRY);
    cache.initialize(1, 320);
    append(cache, 5);
    const snapshot = cache.snapshot();
    using rival = hog(device);
    expectError(() => append(cache, 1), 'ERR_OUT_OF_MEMORY');
    snapshot.dispose();
    append(cache, 315);
    expect([cache.offset, rival.offset > 0]).toEqual([320, true]);
  });

  test('a second initialize reuses the memory of the first', () => {
    using cache = new KVCache(open({ memoryLimit: 4 * MiB }), GEOMETRY);
    cache.initialize(1, 3000);
    append(cache, 2000);
    cache.initialize(2, 1500);
    append(cache, 1500);
    expect(cache.rowOffsets).toEqual([1500, 1500]);
  });

  test.each([false, true])(
    'a sliding cache is flat over 100,000 tokens (contiguous: %s)',
    (contiguous) => {
      const device = open();
      using cache = new KVCache(device, {
        kvHeads: 1,
        headDim: 4,
        window: 64,
        sinks: 4,
        contiguous,
      });
      const token = new Float32Array(4);
      const peakOver = (tokens) => {
        let peak = 0;
        for (let i = 0; i < tokens; i++) {
          cache.append(token.fill(i % 1000), token);
          peak = Math.max(peak, device.memory().usedBytes);
        }
        return { ...device.memory(), usedBytes: peak };
      };
      const early = peakOver(1000);
      expect(peakOver(99000)).toEqual(early);
      using last = cache.fetch({ start: 99999 });
      expect(take(last.keys)).toEqual([999, 999, 999, 999]);
    },
  );

  test('thinly used slabs are compacted before the limit is declared reached', () => {
    const device = open({ memoryLimit: 8 * MiB });
    const caches = range(0, 4).map(() => new KVCache(device, GEOMETRY));
    for (const page of range(0, 50))
      caches.forEach((cache, i) => append(cache, 32, 100 * i + page));
    using kept = caches.pop();
    for (const cache of caches) cache.dispose();
    const pinned = kept.locate(0);

    using large = device.tensor(new Float32Array(MiB), [MiB]);
    expect(device.stats().bytesCopied).toBeGreaterThan(0);
    expect(device.memory().reservedBytes).toBeLessThanOrEqual(8 * MiB);
    expect(kept.locate(0)).toEqual(pinned);
    large.dispose();
    using fetched = kept.fetch();
    const firstOfEachPage = fetched.values.toFloat32Array().filter((_, i) => i % (32 * 128) === 0);
    expect(Array.from(firstOfEachPage)).toEqual(range(300, 350));
  });

  test('idle memory is kept for reuse until it is asked for', () => {
    const device = open();
    const empty = device.memory();
    const fill = () => {
      using model = new ModelCache([new KVCache(device, GEOMETRY), new KVCache(device, GEOMETRY)]);
      for (const layer of model.layers) append(layer, 4000);
      return device.memory();
    };
    expect(fill()).toEqual(fill());
    device.releaseIdleMemory();
    expect(device.memory()).toEqual(empty);
  });

  test('prefaulting changes no byte, and may outlive the device', async () => {
    const device = open();
    const tensor = device.tensor(range(0, 5000), [5000]);
    const ranges = [{ block: tensor[BLOCK], offset: 6, bytes: 19_000 }];
    await contextOf(device).driver.prefault(ranges);
    expect([...tensor.toFloat32Array()]).toEqual(range(0, 5000));
    const pending = contextOf(device).driver.prefault(ranges);
    device.dispose();
    await expect(pending).resolves.toBeUndefined();
  });

  test('absurd sizes are refused at once', () => {
    const device = open();
    const before = device.memory();
    using paged = new KVCache(device, GEOMETRY);
    using contiguous = new KVCache(device, { ...GEOMETRY, contiguous: true });
    expectError(() => paged.initialize(65536, 2 ** 52), 'ERR_OUT_OF_MEMORY');
    expectError(() => contiguous.initialize(65536, 2 ** 20), 'ERR_OUT_OF_MEMORY');
    expectError(() => paged.initialize(2 ** 40, 1), 'ERR_INVALID_ARGUMENT');
    expectError(() => paged.beginWrite(2 ** 31 - 1), 'ERR_OUT_OF_MEMORY');
    expectError(() => paged.beginWrite(2 ** 31), 'ERR_CAPACITY');
    expectError(
      () =>
        paged.append(
          { data: [], shape: [2 ** 40, 0, 1, 128] },
          { data: [], shape: [2 ** 40, 0, 1, 128] },
        ),
      'ERR_OUT_OF_RANGE',
    );
    expect(device.memory()).toEqual(before);
  });
});
