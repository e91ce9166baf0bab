import { join } from 'node:path';
import { KVCache } from 'metal-kv';
import { warmUp } from '../metal/harness';
import { describeBackends, simulator } from '../support/devices';
import { chunks, range } from '../support/lists';
import { attendToken } from '../support/reference';
import { maxError, take } from '../support/values';
import { compile, INCLUDE } from './build';
import { engineFor, GEOMETRY, produced, scoreAt, TOKEN_BYTES, VALUES, WIDTH } from './engine';

const scoresOf = (positions, first = 0) => positions.map((position) => scoreAt(position, first));

function contents(cache) {
  const { keys, values } = cache.fetch();
  return [take(keys), take(values)];
}

/** One query for each head, over all `tokens`, in float64. */
function attention(query, tokens) {
  const [keys, values] = [0, VALUES].map((first) => chunks(produced(0, tokens, first), WIDTH));
  return attendToken(query, keys, values, { ...GEOMETRY, scale: 1 / 1000 });
}

test('metal_kv.h is plain C', async () => {
  const flags = ['-std=c99', '-pedantic', '-Wno-unused-function', '-fsyntax-only', '-x', 'c'];
  const { stderr } = await compile(process.env.CC || 'cc', [...flags, join(INCLUDE, 'metal_kv.h')]);
  expect(stderr).toBe('');
});

const SETUPS = [
  { untracked: false, ownQueue: false },
  { untracked: true, ownQueue: false },
  { untracked: false, ownQueue: true },
  { untracked: true, ownQueue: true },
];

describeBackends("an engine's own kernels", (openDevice, backend) => {
  const engine = engineFor(backend);
  describe.each(SETUPS)('with %j', (setup) => testKernels(engine, openDevice, backend, setup));
});

function testKernels(engine, openDevice, backend, { untracked, ownQueue }) {
  function open(options?) {
    const device = openDevice(options);
    engine.untracked = untracked;
    if (ownQueue) engine.addon.useQueue(device.handle, 'ordered');
    return device;
  }

  test('produce K/V that the cache appends from their buffers', () => {
    const device = open();
    using cache = new KVCache(device, { ...GEOMETRY, dtype: 'f16' });
    using keys = engine.project(device, 0, 40);
    using values = engine.project(device, 0, 40, VALUES);
    cache.append(keys.tensor, values.tensor);
    expect(contents(cache)).toEqual([produced(0, 40), produced(0, 40, VALUES)]);
  });

  test('reuse one buffer for every token that they store, in order with the stores', () => {
    const device = open({ pageTokens: 4 });
    using cache = new KVCache(device, GEOMETRY);
    using token = engine.share(device, [2, WIDTH]);
    for (const position of range(0, 10)) {
      const first = position * WIDTH;
      engine.addon.produce(device.handle, token.id, 0, WIDTH, first);
      engine.addon.produce(device.handle, token.id, TOKEN_BYTES, WIDTH, first + VALUES);
      cache.store({ key: token.tensor, value: token.tensor, valueOffset: TOKEN_BYTES, position });
    }
    expect(contents(cache)).toEqual([produced(0, 10), produced(0, 10, VALUES)]);
  });

  test('write straight into the cache, across pages', () => {
    using cache = new KVCache(open({ pageTokens: 4 }), GEOMETRY);
    engine.write(cache, 3);
    engine.write(cache, 7);
    expect(contents(cache)).toEqual([produced(0, 10), produced(0, 10, VALUES)]);
  });

  test('read what the host appended through the page table, before and after it changes', () => {
    using cache = new KVCache(open({ pageTokens: 4 }), GEOMETRY);
    const append = (first) =>
      cache.append(
        Float32Array.from(produced(0, 10, first)),
        Float32Array.from(produced(0, 10, first + VALUES)),
      );
    append(0);
    using before = engine.score(cache);
    cache.rewind(0);
    append(5);
    expect(engine.scores(cache)).toEqual(scoresOf(range(0, 10), 5));
    expect(take(before.tensor)).toEqual(scoresOf(range(0, 10)));
  });

  test('write into a fork without touching the page that it shared', () => {
    using cache = new KVCache(open({ pageTokens: 4 }), GEOMETRY);
    engine.write(cache, 6);
    using fork = cache.fork();
    fork.rewind(5);
    engine.write(fork, 2, 9);
    expect(engine.scores(fork)).toEqual([...scoresOf(range(0, 5)), ...scoresOf([5, 6], 9)]);
    expect(engine.scores(cache)).toEqual(scoresOf(range(0, 6)));
  });

  test('write and read each row of a ragged batch', () => {
    using cache = new KVCache(open({ pageTokens: 4 }), GEOMETRY);
    cache.initialize(2, 16);
    engine.write(cache, 6);
    cache.rewind([6, 3]);
    engine.write(cache, 3);
    expect(engine.scores(cache, 0)).toEqual(scoresOf(range(0, 9)));
    expect(engine.scores(cache, 1)).toEqual(scoresOf(range(0, 6), 1));
  });

  test.each([false, true])(
    'see the sinks and window of a wrapped ring (contiguous: %s)',
    (contiguous) => {
      const ring = { window: 6, sinks: 2, rewindSlack: 1, contiguous };
      using cache = new KVCache(open({ pageTokens: 4 }), { ...GEOMETRY, ...ring });
      while (cache.offset < 21) engine.write(cache, 1);
      const positions = cache
        .pageTable()
        .flatMap(({ position: at, count }) => range(at, at + count));
      expect(positions).toEqual([0, 1, ...range(14, 21)]);
      expect(engine.scores(cache)).toEqual(scoresOf(positions));
    },
  );

  test('run a whole step with the cache, with nothing through the host', async () => {
    const device = open({ pageTokens: 4 });
    using cache = new KVCache(device, GEOMETRY);
    warmUp(cache, cache.kvHeads);
    device.synchronize();
    const before = device.stats();
    simulator?.resetCounters();

    using keys = engine.project(device, 0, 6);
    using values = engine.project(device, 0, 6, VALUES);
    cache.append(keys.tensor, values.tensor);
    using key = engine.project(device, 6, 1);
    using value = engine.project(device, 6, 1, VALUES);
    cache.store({ key: key.tensor, value: value.tensor, position: 6 });
    engine.write(cache, 3);
    using scores = engine.score(cache);
    using query = engine.project(device, 0, 1, 3);
    using attended = engine.share(device, query.tensor.shape);
    cache.attend(query.tensor, { scale: 1 / 1000, out: attended.tensor });
    using square = engine.share(device, [1]);
    engine.addon.score(device.handle, attended.id, 0, 0, square.id, 0, 1, WIDTH);

    // No kernel has run yet, so the host cannot have seen anything that one wrote.
    if (backend === 'metal' && simulator) {
      expect(simulator.counters()).toMatchObject({ waits: 0, work: { deviceBytesWritten: 0 } });
    }
    await device.finished();
    expect(take(scores.tensor)).toEqual(scoresOf(range(0, 10)));
    const expected = attention(produced(0, 1, 3), 10);
    expect(maxError(take(attended.tensor), expected)).toBeLessThan(1e-3);
    expect(take(square.tensor)[0]).toBeCloseTo(
      expected.reduce((sum, x) => sum + x * x, 0),
      1,
    );
    // On a queue of its own, each of the engine's kernels has metal-kv commit what came before.
    const commandBuffers = backend === 'cpu' ? 0 : 1 + (ownQueue ? 15 : 0);
    expect(device.stats()).toMatchObject({
      commandBuffers: before.commandBuffers + commandBuffers,
      bytesCopied: 0,
    });
  });

  test('wait for a long append that is still queued', () => {
    const device = open();
    const tokens = 1 << (backend === 'cpu' ? 18 : 8);
    using cache = new KVCache(device, GEOMETRY);
    using keys = engine.project(device, 0, tokens);
    using values = engine.project(device, 0, tokens, VALUES);
    cache.append(keys.tensor, values.tensor);
    const { buffer, keyOffset, valueOffset } = cache.locate(tokens - 1);
    using out = engine.share(device, [1]);
    engine.addon.score(device.handle, buffer.handle, keyOffset, valueOffset, out.id, 0, 1, WIDTH);
    expect(take(out.tensor)).toEqual([scoreAt(tokens - 1)]);
  });

  test('share a buffer of any size, without using the memory of the device', async () => {
    const device = open();
    using odd = engine.share(device, [3], 'f16');
    using busy = engine.project(device, 0, 1);
    odd.tensor.write([1, 2, 3]);
    expect(device.memory().usedBytes).toBe(0);
    const results = await Promise.all([odd.tensor.read(), busy.tensor.read()]);
    expect(results.map((values) => Array.from(values))).toEqual([[1, 2, 3], produced(0, 1)]);
  });

  test('share parts of one buffer as queries, keys, values and the result', () => {
    const device = open();
    using cache = new KVCache(device, GEOMETRY);
    const id = engine.addon.allocate(device.handle, 4 + 8 * TOKEN_BYTES, untracked);
    // None starts at a multiple of 8.
    const part = (token, count, first?) => {
      const offset = 4 + token * TOKEN_BYTES;
      const memory = engine.addon.wrap(device.handle, id, count * TOKEN_BYTES, offset);
      const tensor = device.wrap(memory, [1, count, GEOMETRY.kvHeads, GEOMETRY.headDim]);
      if (first !== undefined) engine.addon.produce(device.handle, id, offset, tensor.size, first);
      return tensor;
    };
    using query = part(0, 1, 3);
    using out = part(1, 1);
    using keys = part(2, 3, 0);
    using values = part(5, 3, VALUES);
    cache.append(keys, values);
    cache.attend(query, { scale: 1 / 1000, out });
    expect(maxError(out.toFloat32Array(), attention(produced(0, 1, 3), 3))).toBeLessThan(1e-3);

    // Neither the result nor the host's write has touched its neighbours.
    query.write(produced(0, 1, 9));
    using whole = device.wrap(engine.addon.wrap(device.handle, id, 4 + 8 * TOKEN_BYTES), [
      1 + 8 * WIDTH,
    ]);
    expect(Array.from(whole.toFloat32Array().subarray(1))).toEqual([
      ...produced(0, 1, 9),
      ...out.toFloat32Array(),
      ...produced(0, 3),
      ...produced(0, 3, VALUES),
    ]);

    engine.addon.produce(device.handle, { tensorHandle: keys.handle }, TOKEN_BYTES, WIDTH, 40);
    expect(take(keys).slice(WIDTH, 2 * WIDTH)).toEqual(produced(0, 1, 40));
    engine.addon.free(id);
  });

  test('write and read tensors that metal-kv allocated', () => {
    const device = open();
    using cache = new KVCache(device, GEOMETRY);
    const [keys, values] = [0, VALUES].map((first) => {
      const tensor = device.tensor(new Float32Array(5 * WIDTH), [1, 5, 2, 4]);
      engine.addon.produce(device.handle, { tensorHandle: tensor.handle }, 0, tensor.size, first);
      return tensor;
    });
    cache.append(keys, values);
    using query = engine.project(device, 0, 1, 3);
    using attended = cache.attend(query.tensor, { scale: 1 / 1000 });
    using square = engine.share(device, [1]);
    engine.addon.score(
      device.handle,
      { tensorHandle: attended.handle },
      0,
      0,
      square.id,
      0,
      1,
      WIDTH,
    );
    const expected = attention(produced(0, 1, 3), 5).reduce((sum, x) => sum + x * x, 0);
    expect(take(square.tensor)[0]).toBeCloseTo(expected, 1);
    expect([take(keys), take(values)]).toEqual([produced(0, 5), produced(0, 5, VALUES)]);
  });

  test('keep their place among command buffers that are committed and not waited for', async () => {
    const device = open();
    using cache = new KVCache(device, GEOMETRY);
    using token = device.tensor(produced(0, 1), [1, 1, 2, 4]);
    const pending: Promise<void>[] = [];
    for (const position of range(1, 4)) {
      cache.append(token, token);
      pending.push(device.finished());
      engine.addon.produce(
        device.handle,
        { tensorHandle: token.handle },
        0,
        WIDTH,
        position * WIDTH,
      );
      pending.push(device.finished());
    }
    await Promise.all(pending);
    expect(contents(cache)).toEqual([produced(0, 3), produced(0, 3)]);
  });

  test('hand a result from one command buffer to the next, and to a copy', async () => {
    const device = open();
    using cache = new KVCache(device, GEOMETRY);
    using next = new KVCache(device, GEOMETRY);
    engine.write(cache, 4);
    using query = engine.project(device, 0, 1, 3);
    using out = engine.share(device, query.tensor.shape);
    cache.attend(query.tensor, { scale: 1 / 1000, out: out.tensor });
    const first = out.tensor.read();
    next.append(out.tensor, out.tensor);
    cache.attend(query.tensor, { scale: 1, out: out.tensor });
    const [stored] = contents(next);
    expect(maxError(stored, attention(produced(0, 1, 3), 4))).toBeLessThan(1e-3);
    expect(Array.from(await first)).toEqual(stored);
  });
}
