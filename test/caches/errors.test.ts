// Each refusal has the contract's code, names its cause, and leaves the cache and the memory as they were.

import {
  Device,
  HiddenCache,
  KVCache,
  MLACache,
  ModelCache,
  RecurrentCache,
  Snapshot,
  Tensor,
} from 'metal-kv';
import { filled, labels, tinyCache, write } from '../support/counting';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { detach, zeros } from '../support/values';

const token = zeros(2, 1, 1, 1);

/** Keys that are fine until the values are looked at. */
function sabotaged() {
  const keys = zeros(2, 1, 1, 1);
  const values = {
    shape: keys.shape,
    get data() {
      detach(keys.data);
      return token.data;
    },
  };
  return [keys, values];
}

const REFUSALS = {
  ERR_SHAPE_MISMATCH: [
    [
      /\[ 2, tokens, 1, 1 \] for keys, received \[ 1, 1, 1, 1 \]/,
      (c) => c.append(zeros(1, 1, 1, 1), token),
    ],
    [/values/, (c) => c.append(token, zeros(2, 2, 1, 1))],
    [/values/, (c) => c.append(token, zeros(2, 1, 1, 2))],
    [/keys/, (c) => c.append(zeros(2, 1), token)],
    [/2 values for keys/, (c) => c.append({ data: [1], shape: token.shape }, token)],
    [/queries/, (c) => c.attend(zeros(2, 1, 1, 2))],
    [/queries/, (c) => c.attend(zeros(2, 0, 1, 1))],
    [/sinkLogits/, (c) => c.attend(token, { sinkLogits: [1, 2] })],
    [/out/, (c, { own }) => c.attend(zeros(2, 2, 1, 1), { out: own })],
    [/out.values/, (c, { own }) => c.fetch({ out: { values: own } })],
    [/position/, (c) => c.rewind([1])],
    [/lengths/, (c) => c.preparePrefill({ lengths: [1] })],
    [/leftPadding/, (c) => c.preparePrefill({ lengths: [1, 1], leftPadding: [0] })],
  ],
  ERR_INVALID_ARGUMENT: [
    [/values/, (c) => c.append(token)],
    [/keys/, (c) => c.append([1, 2], [1, 2])],
    [/dtype of keys/, (c) => c.append({ data: new Int32Array(2), shape: token.shape }, token)],
    [/layout/, (c) => c.append({ ...token, layout: 'TBHD' }, token)],
    [/'strides'/, (c) => c.append({ ...token, strides: [] }, token)],
    [/values is detached/, (c) => c.append(token, detach(new Float32Array(2)))],
    [/keys is detached/, (c) => c.append(...sabotaged())],
    [/queries/, (c) => c.attend(token.data)],
    [/scale/, (c) => c.attend(token, { scale: NaN })],
    [/softcap/, (c) => c.attend(token, { softcap: 0 })],
    [/'mask'/, (c) => c.attend(token, { mask: true })],
    [/also an input/, (c, { own }) => c.attend(own, { out: own })],
    [/queries/, (c) => c.fetch({ queries: 0 })],
    [/position/, (c) => c.rewind(1.5)],
    [/position\[1\]/, (c) => c.rewind([1, '1'])],
    [/count/, (c) => c.trim(-1)],
    [/batchSize/, (c) => c.initialize(0, 8)],
    [/maxChunk/, (c) => c.initialize(1, 8, { maxChunk: 0 })],
    [/at least one row/, (c) => c.filterRows([])],
    [/repeat/, (c) => c.filterRows([1, 1])],
    [/caches\[1\]/, (c) => c.mergeRows([c, {}])],
    [/lengths\[0\]/, (c) => c.preparePrefill({ lengths: [-1, 1] })],
    [/whole/, (c) => c.snapshot(1)],
    [/Snapshot/, (c) => c.restore({ start: 0, end: 1 })],
  ],
  ERR_OUT_OF_RANGE: [
    [/3 columns/, (c) => c.attend(zeros(2, 4, 1, 1))],
    [/start/, (c) => c.fetch({ start: 4 })],
    [/row/, (c) => c.fetchRow(2)],
    [/row/, (c) => c.extractRow(-1)],
    [/row/, (c) => c.rowOffset(2)],
    [/keep/, (c) => c.filterRows([0, 2])],
    [/shorter/, (c) => c.trim(4)],
    [/safe integers/, (c) => c.projectedBytes(2 ** 52)],
  ],
  ERR_CAPACITY: [
    [/bound of 100000/, (c) => c.append(zeros(2, 99998, 1, 1), zeros(2, 99998, 1, 1))],
    [/maxTokens/, (c) => c.initialize(1, 100001)],
    [/bound/, (c) => c.preparePrefill({ lengths: [1, 99998] })],
    [/bound/, (c) => c.beginWrite(99998)],
  ],
  ERR_OUT_OF_MEMORY: [
    [/memory limit of 1048576/, (c) => c.append(zeros(2, 90000, 1, 1), zeros(2, 90000, 1, 1))],
    [/memory limit/, (c) => c.appendAndFetch(zeros(2, 35000, 1, 1), zeros(2, 35000, 1, 1))],
    [/memory limit/, (c) => c.initialize(60000, 100000)],
  ],
  ERR_DISPOSED: [
    [/tensor given as values/, (c, { dead }) => c.append(token, dead)],
    [/tensor given as out/, (c, { dead }) => c.attend(token, { out: dead })],
    [/cache given as caches\[0\]/, (c, { deadCache }) => c.mergeRows([deadCache])],
  ],
  ERR_INCOMPATIBLE: [
    [/keys.*another/, (c, { foreign }) => c.append(foreign, token)],
    [/queries.*another/, (c, { foreign }) => c.attend(foreign)],
    [/caches\[0\].*another/, (c, { foreignCache }) => c.mergeRows([foreignCache])],
    [/snapshot.*another/, (c, { foreignSnapshot }) => c.restore(foreignSnapshot)],
    [/window 4/, (c) => c.mergeRows([tinyCache(c.device, { window: 4 })])],
  ],
  ERR_STATE: [
    [/preparePrefill/, (c) => c.finalizePrefill()],
    [/specRoundBegin/, (c) => c.specRoundCommit()],
    [/specRoundBegin/, (c) => c.specRoundRollback(0)],
  ],
};

describeBackends('refusals', (open) => {
  test.each(Object.keys(REFUSALS))('%s', (code) => {
    const [device, other] = [open({ memoryLimit: 2 ** 20 }), open()];
    using cache = tinyCache(device, { maxTokens: 100000 });
    write(cache, range(0, 3), range(10, 13));
    using own = device.tensor(token.data, token.shape);
    using foreign = other.tensor(token.data, token.shape);
    using foreignCache = filled(other, 1);
    using foreignSnapshot = foreignCache.snapshot();
    const [dead, deadCache] = [device.tensor(token.data, token.shape), tinyCache(device)];
    dead.dispose();
    deadCache.dispose();

    const state = () => [cache.rowOffsets, labels(cache), device.memory().usedBytes];
    const before = state();
    for (const [message, call] of REFUSALS[code]) {
      expectError(
        () => call(cache, { own, foreign, foreignCache, foreignSnapshot, dead, deadCache }),
        code,
        message,
      );
      expect(state()).toEqual(before);
    }
    write(cache, [3], [13]);
    expect(labels(cache)).toEqual([range(0, 4), range(10, 14)]);
  });

  test('a refused first append does not set the batch', () => {
    using cache = tinyCache(open(), { maxTokens: 1 });
    expectError(() => write(cache, [1, 2], [3, 4]), 'ERR_CAPACITY');
    expect(cache.batchSize).toBe(0);
  });

  test('constructors refuse bad geometry', () => {
    const device = open();
    const kv = (options) => () => tinyCache(device, options);
    expectError(
      () => new KVCache({}, { kvHeads: 1, headDim: 1 }),
      'ERR_INVALID_ARGUMENT',
      /openDevice/,
    );
    expectError(() => new KVCache(device), 'ERR_INVALID_ARGUMENT', /kvHeads/);
    expectError(kv({ headDim: 0 }), 'ERR_INVALID_ARGUMENT', /headDim/);
    expectError(kv({ dtype: 'i32' }), 'ERR_INVALID_ARGUMENT', /dtype/);
    expectError(kv({ windowSize: 4 }), 'ERR_INVALID_ARGUMENT', /'windowSize'.*window/);
    expectError(kv({ sinks: 4 }), 'ERR_INVALID_ARGUMENT', /without a window/);
    expectError(kv({ kvHeads: 2 ** 30, headDim: 2 ** 30 }), 'ERR_OUT_OF_RANGE');
    expectError(() => new HiddenCache(device, { width: 4, dtype: 'q8' }), 'ERR_INVALID_ARGUMENT');
    expectError(() => new RecurrentCache(device, { shapes: [] }), 'ERR_INVALID_ARGUMENT');
    expectError(
      () => new RecurrentCache(device, { shapes: [3] }),
      'ERR_INVALID_ARGUMENT',
      /shapes\[0\]/,
    );
    expectError(() => new ModelCache([]), 'ERR_INVALID_ARGUMENT');
  });

  test('a forgotten device is named, and not the options that took its place', () => {
    for (const Kind of [KVCache, MLACache, HiddenCache, RecurrentCache]) {
      expectError(() => new Kind({ width: 1 }), 'ERR_INVALID_ARGUMENT', /for device/);
    }
    const config = { model_type: 'llama' };
    expectError(() => ModelCache.fromConfig(config), 'ERR_INVALID_ARGUMENT', /for device/);
  });

  test.each([
    [/openDevice/, Device],
    [/device\.tensor/, Tensor],
    [/cache\.snapshot/, Snapshot],
  ])('a class that is not made with new says how it is: %s', (message, Class) => {
    for (const args of [[], [{}]])
      expectError(() => new Class(...args), 'ERR_INVALID_ARGUMENT', message);
  });

  test('a handle in the wrong place is shown by its class', () => {
    using cache = tinyCache(open());
    expectError(() => cache.mergeRows(cache), 'ERR_INVALID_ARGUMENT', /received \[KVCache\]$/);
  });

  test('query heads must be a multiple of the KV heads', () => {
    using cache = new KVCache(open(), { kvHeads: 2, headDim: 1 });
    expectError(() => cache.attend(zeros(1, 1, 2, 1)), 'ERR_STATE', /empty/);
    cache.append(zeros(1, 1, 2, 1), zeros(1, 1, 2, 1));
    expectError(() => cache.attend(zeros(1, 1, 3, 1)), 'ERR_SHAPE_MISMATCH', /multiple of kvHeads/);
  });

  test('every member of a disposed cache throws', () => {
    const device = open();
    using tensor = device.tensor([1], [1, 1, 1, 1]);
    const cache = filled(device, 2);
    cache.dispose();
    const calls = {
      append: [tensor, tensor],
      appendAndFetch: [tensor, tensor],
      attend: [tensor],
      fetch: [],
      fetchRow: [0],
      initialize: [1, 1],
      reset: [],
      clear: [],
      rewind: [0],
      canRewind: [0],
      trim: [0],
      makeMask: [1],
      fork: [],
      makeEmptyBatch: [],
      extractRow: [0],
      mergeRows: [[]],
      filterRows: [[0]],
      rowOffset: [0],
      snapshot: [],
      restore: [null],
      prepareSnapshots: [[]],
      takeSnapshots: [],
      nextBoundary: [],
      preparePrefill: [{ lengths: [1] }],
      finalizePrefill: [],
      specRoundBegin: [],
      specRoundCommit: [],
      specRoundRollback: [0],
      locate: [0],
      pageTable: [],
      beginWrite: [1],
      commitWrite: [],
      store: [{ key: tensor, value: tensor, position: 0 }],
      bytesPerToken: [],
      projectedBytes: [1],
    };
    for (const [name, args] of Object.entries(calls))
      expectError(() => cache[name](...args), 'ERR_DISPOSED');
    for (const name of [
      'offset',
      'batchSize',
      'rowOffsets',
      'leftPad',
      'byteLength',
      'effectiveLength',
    ]) {
      expectError(() => cache[name], 'ERR_DISPOSED');
    }
  });
});
