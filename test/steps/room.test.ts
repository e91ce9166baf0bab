import { KVCache, ModelCache, PrefixCache } from 'metal-kv';
import { stackOf } from '../../lib/caches/cache';
import { filled, labels, tinyCache, write } from '../support/counting';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { feed } from '../support/plans';
import { MiB, zeros } from '../support/values';
import { rowsOf } from './helpers';

const HEADS = { kvHeads: 2, headDim: 64 };
/** Of 32 tokens of f16 keys and values, in each of two layers. */
const PAGES = 2 * 32 * 2 * 2 * 64 * 2;

const twoLayers = (device) => new ModelCache([0, 1].map(() => new KVCache(device, HEADS)));
const grow = (model, tokens) => feed(model, tokens, (shape) => zeros(...shape));

describeBackends('room', (open) => {
  test('bytesNeeded counts whole pages, and the copies of shared ones', () => {
    using model = twoLayers(open());
    expect(model.bytesNeeded([1, 33, 0])).toBe(3 * PAGES);
    grow(model, 40);
    expect([24, 25].map((tokens) => model.bytesNeeded([tokens]))).toEqual([0, PAGES]);
    model.selectRows([0, 0]);
    expect(model.bytesNeeded([25, 0])).toBe(2 * PAGES);
  });

  test('as many short requests are admitted as canStep promises, and no more fit', () => {
    const device = open({ memoryLimit: 4 * MiB });
    using batch = twoLayers(device);
    const short = (rows) => new Array(rows).fill(10);
    const most = range(1, 200).findLast((rows) => batch.canStep(short(rows)));
    const { availableBytes } = device.memory();
    expect(most).toBe(Math.floor(availableBytes / PAGES));

    const error = expectError(
      () => batch.beginStep({ lengths: short(most + 1) }),
      'ERR_OUT_OF_MEMORY',
    );
    expect(error.details).toEqual({ neededBytes: (most + 1) * PAGES, availableBytes });
    using step = batch.beginStep({ lengths: short(most) });
    feed(batch, step.tokens, (shape) => zeros(...shape), 1);
    step.commit();
    expect(batch.rowOffsets).toEqual(short(most));
  });

  test('prefixes give way to a step that fits without them, and not to one that does not', async () => {
    const device = open({ memoryLimit: 4 * MiB });
    using prefixes = new PrefixCache(device, { maxBytes: 4 * MiB, namespace: 'model' });
    using model = twoLayers(device);
    const pages = Math.floor(device.memory().availableBytes / PAGES);
    grow(model, 32 * 50);
    await prefixes.insert(model, range(0, 32 * 50));
    expect(model.exclusiveBytes(0)).toBe(50 * PAGES);
    model.selectRows([]);

    expect([pages, pages + 1].map((count) => model.canStep([32 * count]))).toEqual([true, false]);
    expectError(() => model.beginStep({ lengths: [32 * (pages + 1)] }), 'ERR_OUT_OF_MEMORY');
    expect(prefixes.stats().evictions).toBe(0);
    model.beginStep({ lengths: [32 * pages] }).abort();
    expect(prefixes.stats().evictions).toBeGreaterThan(0);
  });

  test('a step draws on what initialize has promised', () => {
    const device = open({ memoryLimit: 4 * MiB });
    using model = twoLayers(device);
    model.initialize(2, 64);
    using rest = twoLayers(device);
    rest.initialize(1, 32 * Math.floor(device.memory().availableBytes / PAGES));
    expect(model.canStep([64, 33])).toBe(true);
    model.beginStep({ lengths: [64, 33] }).abort();
  });

  test('exclusiveBytes is what dropping the row frees', () => {
    const device = open();
    using model = twoLayers(device);
    grow(model, 70);
    model.selectRows([0, 0]);
    expect(model.exclusiveBytes(1)).toBe(0);
    grow(model, 30);
    const [exclusive, before] = [model.exclusiveBytes(1), device.memory().usedBytes];
    model.selectRows([0]);
    expect([exclusive, before - device.memory().usedBytes]).toEqual([2 * PAGES, 2 * PAGES]);
  });

  test('a capacity error names the row and its bound', () => {
    const device = open();
    using cache = rowsOf(device, [[1], [1, 2, 3]], { maxTokens: 4 });
    for (const call of [
      () => cache.beginStep({ lengths: [3, 2] }),
      () => write(cache, [1, 1], [1, 1]),
    ]) {
      expect(expectError(call, 'ERR_CAPACITY').details).toEqual({ row: 1, bound: 4 });
    }
    using ring = filled(device, 20, { window: 4, rewindSlack: 2, contiguous: true });
    expect([ring.canStep([2]), ring.canStep([3])]).toEqual([true, false]);
    const error = expectError(
      () => ring.beginStep({ lengths: [3] }),
      'ERR_CAPACITY',
      /rewindSlack/,
    );
    expect(error.details).toEqual({ row: 0, bound: 22 });
  });

  test.each([false, true])(
    'selectRows repeats rows, which then go their own ways (contiguous: %s)',
    (contiguous) => {
      using cache = rowsOf(open(), [[1, 2], [10]], { contiguous, maxTokens: 8 });
      expectError(() => cache.selectRows([0, 2]), 'ERR_OUT_OF_RANGE', /indices/);
      cache.selectRows(Int32Array.of(1, 0, 1));
      write(cache, [11], [3], [12]);
      expect(labels(cache)).toEqual([
        [10, 11],
        [1, 2, 3],
        [10, 12],
      ]);
      cache.selectRows([]);
      expect([cache.batchSize, cache.device.memory().usedBytes]).toEqual([0, 0]);
    },
  );

  test('admitting a row looks at none of the rows that are there', () => {
    const device = open();
    using batch = new ModelCache([tinyCache(device), tinyCache(device)]);
    using request = batch.makeEmptyBatch();
    write(request, [1, 2]);
    batch.mergeRows([request, request]);
    let reads = 0;
    for (const { rows } of stackOf(batch).layers) {
      Object.defineProperty(rows[0], 'length', { get: () => (reads++, 2) });
    }
    for (let i = 0; i < 10; i++) batch.mergeRows([request]);
    expect([batch.batchSize, batch.offset, reads]).toEqual([12, 2, 0]);
  });
});
