import { join } from 'node:path';
import { KVCache } from 'metal-kv';
import { contextOf } from '../../lib/device/device';
import { describeBackends, environmentFor, simulator } from '../support/devices';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { runNode } from '../support/processes';
import { take } from '../support/values';
import { engineFor, GEOMETRY, produced, scoreAt, WIDTH } from './engine';

/** The functions of metal_kv.h throw plain errors, which have the codes of MetalKVError. */
function expectRefusal(call, code, message) {
  expect(call).toThrow(expect.objectContaining({ code, message: expect.stringMatching(message) }));
}

describeBackends('the lifetimes of what an engine shares', (open, backend) => {
  const engine = engineFor(backend);
  const simulated = backend === 'metal' && simulator;

  /** Gives a function that counts the calls of `release` since now. */
  function countReleases() {
    const before = engine.addon.releases();
    return () => engine.addon.releases() - before;
  }

  test('a tensor outlives the engine’s hold on its buffer, and is released once', () => {
    const device = open();
    const releases = countReleases();
    const { id, tensor } = engine.project(device, 0, 2);
    engine.addon.free(id);
    expect(Array.from(tensor.toFloat32Array())).toEqual(produced(0, 2));
    expect(releases()).toBe(0);
    tensor.dispose();
    expect(releases()).toBe(1);
    device.dispose();
    expect(releases()).toBe(1);
  });

  test('a buffer that both sides let go of lasts until the queued append has read it', () => {
    const device = open();
    const tokens = 1 << (backend === 'cpu' ? 18 : 4);
    using cache = new KVCache(device, GEOMETRY);
    const releases = countReleases();
    {
      using shared = engine.project(device, 0, tokens);
      cache.append(shared.tensor, shared.tensor);
    }
    if (simulated) expect(releases()).toBe(0);
    device.synchronize();
    expect(releases()).toBe(1);
    using last = cache.fetch({ start: tokens - 1 });
    expect(take(last.values)).toEqual(produced(tokens - 1, 1));
  });

  test('the engine keeps its buffer and its contents when the tensor goes first', () => {
    const device = open();
    const { id, tensor } = engine.project(device, 0, 1);
    tensor.dispose();
    device.synchronize();
    const again = device.wrap(engine.addon.wrap(device.handle, id, WIDTH * 4), [WIDTH]);
    expect(take(again)).toEqual(produced(0, 1));
    engine.addon.free(id);
  });

  test('a kernel that is encoded reads its pages though the cache is disposed and they are reused', () => {
    const device = open({ pageTokens: 4 });
    const cache = new KVCache(device, GEOMETRY);
    engine.write(cache, 6);
    using scores = engine.score(cache);
    cache.dispose();
    using next = new KVCache(device, GEOMETRY);
    next.append(new Float32Array(8 * WIDTH), new Float32Array(8 * WIDTH));
    next.clear();
    device.releaseIdleMemory();
    expect(take(scores.tensor)).toEqual(range(0, 6).map((position) => scoreAt(position)));
  });

  test('disposing the device runs the engine’s work, releases its memory, and frees all else', () => {
    const live = simulated && simulator.live();
    const releases = countReleases();
    const device = open();
    const cache = new KVCache(device, GEOMETRY);
    engine.write(cache, 2);
    const { id, tensor } = engine.score(cache);
    device.dispose();
    expect([tensor.disposed, releases()]).toEqual([true, 1]);

    const other = open();
    const scores = other.wrap(engine.addon.wrap(other.handle, id, 8), [2]);
    expect(take(scores)).toEqual([scoreAt(0), scoreAt(1)]);
    other.dispose();
    engine.addon.free(id);
    if (simulated) expect(simulator.live()).toEqual(live);
  });

  test('the handles of what is gone are refused', () => {
    const [device, other] = [open(), open()];
    const { handle } = device;
    const cache = new KVCache(device, GEOMETRY);
    const locate = () => {
      engine.write(cache, 1);
      return cache.locate(0).buffer.handle;
    };
    const produce = (on, buffer) => () => engine.addon.produce(on, buffer, 0, 1, 0);

    const released = locate();
    cache.clear();
    device.releaseIdleMemory();
    const orphan = locate();
    expectRefusal(produce(handle, released), 'ERR_DISPOSED', /buffer has been released/);
    device.dispose();
    expectRefusal(produce(handle, orphan), 'ERR_DISPOSED', /device is disposed/);
    expectRefusal(produce(other.handle, orphan), 'ERR_DISPOSED', /buffer has been released/);
    expectError(() => device.handle, 'ERR_DISPOSED');
  });

  test('a handle of the wrong kind, or of another device, is refused', () => {
    const [device, other] = [open(), open()];
    using cache = new KVCache(device, GEOMETRY);
    engine.write(cache, 1);
    const { buffer } = cache.locate(0);
    const produce = (on, target) => () => engine.addon.produce(on, target, 0, 1, 9);
    const strangers = [undefined, null, 'handle', {}, device, buffer, () => {}];

    for (const wrong of [...strangers, 1, buffer.handle]) {
      expectRefusal(produce(wrong, buffer.handle), 'ERR_INVALID_ARGUMENT', /metal-kv device/);
    }
    for (const wrong of [...strangers, device.handle]) {
      expectRefusal(produce(device.handle, wrong), 'ERR_INVALID_ARGUMENT', /a buffer's handle/);
    }
    for (const wrong of [...strangers, device.handle, buffer.handle]) {
      expectError(() => device.wrap(wrong, [1]), 'ERR_INVALID_ARGUMENT', /metalkv_api.wrap/);
    }
    expectRefusal(produce(other.handle, buffer.handle), 'ERR_INCOMPATIBLE', /another device/);
    expect(engine.scores(cache)).toEqual([scoreAt(0)]);
  });

  test('memory becomes one tensor that fits it, on its own device', () => {
    const [device, other] = [open(), open()];
    const releases = countReleases();
    const id = engine.addon.allocate(device.handle, 16);
    const wrap = (bytes) => engine.addon.wrap(device.handle, id, bytes);
    expectRefusal(() => wrap(0), 'ERR_INVALID_ARGUMENT', /memory to wrap/);
    if (backend === 'metal') expectRefusal(() => wrap(20), 'ERR_INVALID_ARGUMENT', /20 bytes/);

    const memory = wrap(16);
    expectError(() => other.wrap(memory, [4]), 'ERR_INCOMPATIBLE', /another device/);
    expectError(() => device.wrap(memory, [5]), 'ERR_SHAPE_MISMATCH', /20 bytes.*16/);
    expect(releases()).toBe(0);
    device.wrap(memory, [4]).dispose();
    expectError(() => device.wrap(memory, [4]), 'ERR_STATE', /already/);
    expect(releases()).toBe(1);
    engine.addon.free(id);
  });

  test('a part of a buffer must lie within it, and a tensor within the part', () => {
    const device = open();
    const releases = countReleases();
    const id = engine.addon.allocate(device.handle, 16);
    const wrap = (bytes, offset) => () => engine.addon.wrap(device.handle, id, bytes, offset);
    expectRefusal(wrap(4, 2), 'ERR_INVALID_ARGUMENT', /multiple of 4/);
    expectRefusal(wrap(8, -4), 'ERR_INVALID_ARGUMENT', /ends before byte 2\^53/);
    if (backend === 'metal') expectRefusal(wrap(8, 12), 'ERR_INVALID_ARGUMENT', /20 bytes/);

    const memory = wrap(8, 8)();
    expectError(() => device.wrap(memory, [3]), 'ERR_SHAPE_MISMATCH', /12 bytes.*has 8/);
    device.wrap(memory, [2]).dispose();
    expect(releases()).toBe(1);
    engine.addon.free(id);
  });

  test('a tensor’s handle is refused if it is stale, empty, forged or of another device', () => {
    const [device, other] = [open(), open()];
    const produce = (on, tensorHandle) => () =>
      engine.addon.produce(on.handle, { tensorHandle }, 0, 1, 0);
    const tensor = device.tensor([7], [1]);
    const { handle } = tensor;
    const [buffer] = (handle as () => unknown[])();
    const forged = [() => {}, () => [], () => [buffer, -4, 4], () => [buffer, 0, 2 ** 50]];
    for (const wrong of [undefined, 1, {}, tensor, device.handle, buffer, ...forged]) {
      expectRefusal(produce(device, wrong), 'ERR_INVALID_ARGUMENT', /a tensor's handle/);
    }
    expectRefusal(produce(other, handle), 'ERR_INCOMPATIBLE', /another device/);
    using empty = device.tensor([], [0]);
    expectRefusal(produce(device, empty.handle), 'ERR_INVALID_ARGUMENT', /at least one element/);

    expect(take(tensor)).toEqual([7]);
    expectRefusal(produce(device, handle), 'ERR_DISPOSED', /tensor/);
    expectError(() => tensor.handle, 'ERR_DISPOSED');
  });

  if (simulated) {
    test.each(['signal_event', 'wait_for_event'])('a queue that forgets %s races', (forgotten) => {
      const device = open();
      simulator.configure({ quiet: true });
      using cache = new KVCache(device, GEOMETRY);
      engine.untracked = true;
      engine.addon.useQueue(device.handle, forgotten);
      using token = engine.project(device, 0, 1);
      cache.append(token.tensor, token.tensor);
      engine.addon.produce(device.handle, token.id, 0, WIDTH, 1);
      cache.append(token.tensor, token.tensor);
      device.dispose();
      simulator.drain();
      expect(simulator.violations()[0]).toMatch(/races with/);
    });

    test('a failure leaves no later work waiting for an untracked buffer', () => {
      const device = open();
      engine.untracked = true;
      using shared = engine.project(device, 0, 1);
      simulator.configure({ failCommandBuffer: 1, eventTimeoutMs: 1 });
      // Unlike `finished`, this commits and leaves nobody waiting, so the failure is not yet seen.
      contextOf(device).driver['addon'].flush(device.handle);
      engine.addon.produce(device.handle, shared.id, 0, WIDTH, 1);
      expectError(() => device.synchronize(), 'ERR_DEVICE', /injected/);
      device.dispose();
    });

    test('a failure of the engine’s command buffer fails the device, for both sides', () => {
      const device = open();
      using shared = engine.project(device, 0, 1);
      simulator.configure({ failCommandBuffer: 1 });
      expectError(() => shared.tensor.toFloat32Array(), 'ERR_DEVICE');
      const produce = () => engine.addon.produce(device.handle, shared.id, 0, 1, 0);
      expectRefusal(produce, 'ERR_DEVICE', /GPU work failed/);
      device.dispose();
    });
  }

  test('memory that is never disposed is released by collection, or when its worker ends', () => {
    const args = ['--expose-gc', join(__dirname, 'abandon.js'), engine.path];
    expect(runNode(args, { env: environmentFor(backend) })).toEqual({
      status: 0,
      stdout: 'collected: 2\nafter the worker: 4\n',
      stderr: '',
    });
  });
});
