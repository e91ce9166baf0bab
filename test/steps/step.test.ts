import { HiddenCache, MLACache, ModelCache, RecurrentCache } from 'metal-kv';
import { contextOf } from '../../lib/device/device';
import { filled, labels, tinyCache, write } from '../support/counting';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { observe } from '../support/plans';
import { seeded } from '../support/random';
import { roundTo } from '../support/reference';
import { randomInput, take, zeros } from '../support/values';
import { means, pack, rowsOf } from './helpers';

describeBackends('steps', (open) => {
  test('one of no tokens takes empty arrays', () => {
    using cache = filled(open(), 2);
    using step = cache.beginStep({ lengths: [0] });
    pack(cache, []);
    expect(means(cache, step)).toEqual([]);
  });

  test('a bound that is passed is named with its row', () => {
    using source = rowsOf(open(), [[1], range(0, 9)]);
    using snapshot = source.snapshot();
    using small = tinyCache(source.device, { maxTokens: 4 });
    const failing = (row) => expect.objectContaining({ details: { row, bound: 4 } });
    expect(() => small.restore(snapshot)).toThrow(failing(1));
    expect(() => small.initialize(1, 8)).toThrow(failing(0));
  });

  test('each row takes its own tokens from one packed input', () => {
    using cache = rowsOf(open(), [[1, 2], [10], [], [30, 31, 32]]);
    using step = cache.beginStep({ lengths: [1, 3, 2, 0] });
    expect([step.tokens, [...step.starts], [...step.positions]]).toEqual([
      6,
      [0, 1, 4, 6, 6],
      [2, 1, 2, 3, 0, 1],
    ]);
    pack(cache, [3, 11, 12, 13, 20, 21]);
    expect(means(cache, step)).toEqual([2, 10.5, 11, 11.5, 20, 20.5]);
    step.commit([1, 2, 2, 0]);
    expect(labels(cache)).toEqual([
      [1, 2, 3],
      [10, 11, 12],
      [20, 21],
      [30, 31, 32],
    ]);
  });

  test('a layer takes one native call to append for all rows, and one to attend', () => {
    const device = open();
    using cache = tinyCache(device);
    using step = cache.beginStep({ lengths: range(0, 40).map((row) => 1 + (row % 3)) });
    const run = jest.spyOn(contextOf(device).driver, 'send');
    pack(cache, range(0, step.tokens));
    cache.attend(new Float32Array(step.tokens)).dispose();
    expect(run).toHaveBeenCalledTimes(2);
  });

  test('a token of a tree sees its ancestors, and the kept path becomes consecutive', () => {
    using cache = filled(open({ pageTokens: 2 }), 1);
    using step = cache.beginStep({ lengths: [6], parents: [[-1, -1, 1, 2, 2, 4]] });
    expect([...step.positions]).toEqual([1, 1, 2, 3, 3, 4]);
    pack(cache, [100, 2, 4, NaN, 6, 8]);
    expect(means(cache, step)).toEqual([50, 1, 2, NaN, 3, 4]);
    step.commit([[1, 2, 4, 5]]);
    expect(labels(cache)).toEqual([[0, 2, 4, 6, 8]]);
  });

  test('a tree takes the pages of its tokens, and no copy of the row', () => {
    using cache = filled(open(), 64);
    expect(cache.bytesNeeded([15])).toBe(cache.projectedBytes(32));
  });

  test('the tokens of a span see each other, further than the window reaches', () => {
    using cache = filled(open(), 4, { window: 2 });
    using step = cache.beginStep({ lengths: [6], bidirectional: [{ row: 0, start: 5, end: 9 }] });
    pack(cache, [4, 5, 6, 7, 8, 9]);
    expect(means(cache, step)).toEqual([3.5, 6, 6.5, 6.5, 6.5, 8.5]);
  });

  test('sparse attention follows a tree by position', () => {
    using cache = new MLACache(open(), { kvLoraRank: 1, ropeHeadDim: 1, dsa: { headDim: 1 } });
    cache.append(Float32Array.of(1), Float32Array.of(0), Float32Array.of(1));
    using step = cache.beginStep({ lengths: [3], parents: [[-1, -1, 1]] });
    const tokens = Float32Array.of(9, 5, 3);
    cache.append(tokens, new Float32Array(3), tokens);
    const ones = (...shape) => ({ data: [1, 1, 1], shape });
    using indices = cache.selectTopK(ones(1, step.tokens, 1, 1), ones(1, step.tokens, 1), 1);
    expect([...indices.toFloat32Array()]).toEqual([1, 1, 1]);
    const queries = new Float32Array(3);
    expect(take(cache.attend(queries, queries, { scale: 1, indices }))).toEqual([9, 5, 5]);
  });

  test.each(['f16', 'bf16'])('attend gives %s, rounded once', (dtype) => {
    const device = open();
    using cache = tinyCache(device, { headDim: 8 });
    const [keys, values, queries] = range(1, 4).map((i) => randomInput([2, 5, 1, 8], seeded(i)));
    cache.append(keys, values);
    const out = cache.attend(queries, { dtype });
    expect(out.dtype).toBe(dtype);
    const rounded = take(cache.attend(queries)).map((value) => roundTo(dtype, value));
    expect(take(cache.attend(queries, { dtype, out }))).toEqual(rounded);
  });

  test.each([0, 1, 2, 3, 4])('an abort after %i layers leaves no trace', (done) => {
    const device = open({ pageTokens: 4 });
    const window = { window: 4, rewindSlack: 3 };
    using model = new ModelCache([
      tinyCache(device),
      tinyCache(device, window),
      tinyCache(device, { ...window, contiguous: true }),
      new RecurrentCache(device, { shapes: [[1]] }),
    ]);
    write(model, range(0, 21), range(50, 71));
    using sharer = model.fork();
    const before = [observe(model), device.memory().usedBytes];
    {
      using step = model.beginStep({ lengths: [3, 1] });
      for (const layer of model.layers.slice(0, done)) {
        if (layer.shapes) layer.update([Float32Array.of(7, 8)], step.tokens);
        else pack(layer, [7, 7, 7, 8]);
      }
    }
    expect([observe(model), device.memory().usedBytes]).toEqual(before);
    for (const cache of [model, sharer]) cache.layers[2].trim(3);
    expect(labels(model.layers[2])).toEqual(labels(sharer.layers[2]));
  });

  test('a recurrent row that sits a step out keeps its state', () => {
    using cache = new RecurrentCache(open(), { shapes: [[1]] });
    write(cache, [1], [2]);
    using step = cache.beginStep({ lengths: [0, 4] });
    cache.update([Float32Array.of(NaN, 6)]);
    step.commit();
    expect([cache.rowOffsets, take(cache.fetch().states[0])]).toEqual([
      [1, 5],
      [1, 6],
    ]);
  });

  test('an engine that attends by itself can fetch and mask a step', () => {
    using cache = rowsOf(open(), [[1, 2, 3], [10]], { window: 2 });
    using step = cache.beginStep({ lengths: [1, 2] });
    pack(cache, [4, 11, 12]);
    expect(labels(cache, { queries: 2 })).toEqual([
      [3, 4],
      [10, 11, 12],
    ]);
    expect(cache.makeMask(2).data.join('')).toBe('100' + '011' + '110' + '011');
    step.commit();
  });

  test('an engine can locate the positions of a step, and say that it has written them', () => {
    using cache = filled(open({ pageTokens: 4 }), 3);
    using step = cache.beginStep({ lengths: [3] });
    expect(cache.pageTable().map(({ position, count }) => [position, count])).toEqual([
      [0, 4],
      [4, 2],
    ]);
    cache.commitWrite();
    step.commit(1);
    expect(cache.offset).toBe(4);
  });

  test('a step of no tokens is allowed', () => {
    using cache = new HiddenCache(open(), { width: 2 });
    cache.beginStep({ lengths: [0, 0] }).commit();
    expect(cache.rowOffsets).toEqual([0, 0]);
  });

  test.each(['reset', 'clear', 'dispose'])(
    '%s ends a step, whose abort then does nothing',
    (end) => {
      using cache = filled(open(), 3);
      using sharer = cache.fork();
      const step = cache.beginStep({ lengths: [2] });
      cache[end]();
      expectError(() => step.commit(), end === 'dispose' ? 'ERR_DISPOSED' : 'ERR_STATE');
      if (end !== 'dispose') write(cache, [5]);
      step.abort();
      if (end !== 'dispose') expect(labels(cache)).toEqual([[5]]);
      expect(labels(sharer)).toEqual([[0, 1, 2]]);
    },
  );

  describe('refusals change nothing', () => {
    const tree = [null, [-1, 0, 0]];
    const span = (start, end, row = 1) => ({ row, start, end });

    test.each([
      [{ lengths: undefined }, 'ERR_INVALID_ARGUMENT', /an array for lengths/],
      [{ lengths: [] }, 'ERR_INVALID_ARGUMENT', /at least one row/],
      [{ lengths: [1] }, 'ERR_SHAPE_MISMATCH', /2, the batch size/],
      [{ lengths: [1, -1] }, 'ERR_INVALID_ARGUMENT', /lengths\[1\]/],
      [{ lengths: [1, 1.5] }, 'ERR_INVALID_ARGUMENT', /lengths\[1\]/],
      [{ lengths: new Int32Array(2 ** 20) }, 'ERR_OUT_OF_RANGE', /at most 65536/],
      [{ lengths: [1, 2 ** 31 - 1] }, 'ERR_CAPACITY', /bound/],
      [{ length: 3 }, 'ERR_INVALID_ARGUMENT', /Unknown option 'length'/],
      [{ parents: [null] }, 'ERR_SHAPE_MISMATCH', /length of parents/],
      [{ parents: [null, [-1, 0]] }, 'ERR_SHAPE_MISMATCH', /parents\[1\]/],
      [{ parents: [null, [-1, 1, 0]] }, 'ERR_OUT_OF_RANGE', /parents\[1\]\[1\]/],
      [{ parents: [null, [-2, 0, 0]] }, 'ERR_OUT_OF_RANGE', /parents\[1\]\[0\]/],
      [{ bidirectional: [span(0, 2)] }, 'ERR_OUT_OF_RANGE', /within the step, \[1, 4\)/],
      [{ bidirectional: [span(2, 5)] }, 'ERR_OUT_OF_RANGE', /within the step/],
      [{ bidirectional: [span(2, 2)] }, 'ERR_INVALID_ARGUMENT', /bidirectional\[0\].end/],
      [{ bidirectional: [span(1, 2, 2)] }, 'ERR_OUT_OF_RANGE', /bidirectional\[0\].row/],
      [{ bidirectional: [span(2, 4), span(1, 3)] }, 'ERR_INVALID_ARGUMENT', /no other span/],
      [{ parents: tree, bidirectional: [span(1, 3)] }, 'ERR_INVALID_ARGUMENT', /tree/],
    ])('beginStep: %#', (options, code, message) => {
      using cache = rowsOf(open(), [[1, 2], [10]]);
      expectError(() => cache.beginStep({ lengths: [1, 3], ...options }), code, message);
      write(cache, [3], [11]);
      expect(labels(cache)).toEqual([
        [1, 2, 3],
        [10, 11],
      ]);
    });

    test.each([
      [undefined, 'ERR_INVALID_ARGUMENT', /one path/],
      [[1, 3], 'ERR_INVALID_ARGUMENT', /one path/],
      [[1], 'ERR_SHAPE_MISMATCH', /length of keep/],
      [[2, [0]], 'ERR_OUT_OF_RANGE', /keep\[0\]/],
      [[-1, [0]], 'ERR_OUT_OF_RANGE', /keep\[0\]/],
      [[1, [1]], 'ERR_INVALID_ARGUMENT', /a root/],
      [[1, [0, 1, 2]], 'ERR_INVALID_ARGUMENT', /a child of token 1/],
      [[1, [0, 3]], 'ERR_OUT_OF_RANGE', /keep\[1\]\[1\]/],
    ])('commit(%j)', (keep, code, message) => {
      using cache = rowsOf(open(), [[1, 2], [10]]);
      using step = cache.beginStep({ lengths: [1, 3], parents: tree });
      pack(cache, [3, 11, 12, 13]);
      expectError(() => step.commit(keep), code, message);
      step.commit([1, [0, 2]]);
      expect(labels(cache)).toEqual([
        [1, 2, 3],
        [10, 11, 13],
      ]);
    });

    test('calls out of order', () => {
      const device = open();
      using model = new ModelCache([tinyCache(device), tinyCache(device)]);
      const [first, second] = model.layers;
      using step = model.beginStep({ lengths: [1, 2] });
      expectError(() => first.attend(zeros(1, 3, 1, 1)), 'ERR_STATE', /append first/);
      expectError(() => write(first, [1, 1], [2, 2]), 'ERR_SHAPE_MISMATCH', /\[ 1, 3, 1, 1 \]/);
      pack(first, [1, 2, 3]);
      expectError(() => pack(first, [1, 2, 3]), 'ERR_STATE', /already/);
      expectError(() => first.attend(new Float32Array(4)), 'ERR_SHAPE_MISMATCH', /multiple of 3/);
      expectError(() => step.commit(), 'ERR_STATE', /layer 1 has not appended/);
      const others = [
        () => model.beginStep({ lengths: [1, 1] }),
        () => model.filterRows([0]),
        () => model.rewind(0),
        () => model.snapshot(),
        () => model.fork(),
        () => model.specRoundBegin(),
      ];
      for (const call of others) expectError(call, 'ERR_STATE', /during a step/);
      expect(model.canStep([1, 1])).toBe(false);
      pack(second, [1, 2, 3]);
      step.commit();
      expectError(() => step.commit(), 'ERR_STATE', /already/);
      step.abort();
      expect(model.rowOffsets).toEqual([1, 2]);
    });

    test('a tree on recurrent state', () => {
      using cache = new RecurrentCache(open(), { shapes: [[1]] });
      const begin = () => cache.beginStep({ lengths: [2], parents: [[-1, -1]] });
      expectError(begin, 'ERR_UNSUPPORTED', /recurrent/);
      expect(cache.batchSize).toBe(0);
    });

    test('a stray option of append', () => {
      const device = open();
      const [token, stray] = [zeros(1, 1, 1), { layout: 'BHTD' }];
      using model = new ModelCache([
        tinyCache(device),
        new MLACache(device, { kvLoraRank: 1, ropeHeadDim: 1 }),
        new HiddenCache(device, { width: 1 }),
      ]);
      const inputs = [[token, token], [token, token, null], [token]];
      model.layers.forEach((layer, i) => {
        expectError(() => layer.append(...inputs[i], stray), 'ERR_INVALID_ARGUMENT', /no options/);
        expect(layer.batchSize).toBe(0);
      });
    });
  });
});
