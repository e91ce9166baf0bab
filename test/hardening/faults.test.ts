// What a user sees when Metal goes wrong, with each fault injected by the simulator.

import { KVCache, PrefixCache, saveCache } from 'metal-kv';
import { PassThrough } from 'node:stream';
import { filled, labels, meansSeen, tinyCache, write } from '../support/counting';
import { describeSimulated, openBackend, simulator } from '../support/devices';
import { expectError, expectRejection } from '../support/errors';
import { range } from '../support/lists';

describeSimulated('faults of Metal', (open) => {
  let warn;
  beforeEach(() => (warn = jest.spyOn(process, 'emitWarning').mockImplementation(() => {})));
  afterEach(() => warn.mockRestore());

  test.each([
    [{ compileError: 'program_source:7: no such type' }, /program_source:7: no such type/],
    [{ pipelineError: 'too many registers' }, /too many registers/],
    [{ wrongKernel: 'store' }, /probe/],
    [{ wrongKernel: 'shift' }, /probe/],
    [{ wrongKernel: 'attend' }, /probe/],
    [{ failCommandBuffer: 1 }, /GPU work failed/],
    [{ failCommandBuffer: 3 }, /GPU work failed/],
    [{ nilFrom: 'newBuffer' }, /buffer|allocate/i],
    [{ nilFrom: 'newCommandQueue' }, /queue/i],
    [{ nilFrom: 'commandBuffer' }, /command buffer/i],
    [{ nilFrom: 'computeCommandEncoder' }, /encoder/i],
  ])("%j makes 'metal' throw and 'auto' warn", (fault, cause) => {
    const before = simulator.live();
    simulator.configure(fault);
    expect(() => open()).toThrow(cause);
    simulator.configure(fault);
    expect(open({ backend: 'auto' }).backend).toBe('cpu');
    expect(warn.mock.calls).toEqual([
      [expect.stringMatching(cause), { code: 'METAL_KV_FALLBACK' }],
    ]);
    simulator.drain();
    expect(simulator.live()).toEqual(before);
  });

  test('with no device at all, Metal is unsupported', () => {
    simulator.configure({ noDevice: true });
    expectError(() => open(), 'ERR_UNSUPPORTED', /Metal/);
    expect(open({ backend: 'auto' }).backend).toBe('cpu');
  });

  test.each([
    {},
    { noDefaultDevice: true },
    { profile: 'paravirtual' },
    { brokenSimd: true },
    { eager: true },
  ])("'auto' opens Metal, which works, under %j", (settings) => {
    simulator.configure(settings);
    const device = open({ backend: 'auto' });
    using cache = filled(device, 101);
    expect([device.backend, meansSeen(cache, 1), warn.mock.calls]).toEqual(['metal', [[50]], []]);
  });

  test("the default limit is half of Metal's working set, and no buffer passes its largest", () => {
    simulator.configure({ recommendedMaxWorkingSetSize: 2 ** 32, maxBufferLength: 2 ** 26 });
    const device = open();
    using cache = tinyCache(device, { contiguous: true });
    expect(device.memory().limitBytes).toBe(2 ** 31);
    expectError(() => cache.initialize(1, 2 ** 24), 'ERR_OUT_OF_MEMORY', /largest buffer/);
  });

  test('a failed allocation changes nothing, and the device goes on', () => {
    const device = open();
    using cache = new KVCache(device, { kvHeads: 1, headDim: 1, contiguous: true });
    simulator.configure({ failAllocation: 2 });
    expectError(() => cache.initialize(3, 100), 'ERR_OUT_OF_MEMORY');
    expect([cache.batchSize, device.memory().usedBytes]).toEqual([0, 0]);
    cache.initialize(1, 100);
    write(cache, range(0, 5));
    expect(labels(cache)).toEqual([range(0, 5)]);
  });

  test.each([
    ['a read', (_, out) => out.toFloat32Array()],
    ['an awaited read', (_, out) => out.read()],
    ['synchronize', (cache) => cache.device.synchronize()],
    ['finished', (cache) => cache.device.finished()],
    ['a save', (cache) => saveCache(cache, new PassThrough().resume())],
  ])('a failed command buffer fails %s, and the device for good', async (_, observe) => {
    using device = openBackend('metal');
    const prefixes = new PrefixCache(device, { maxBytes: 2 ** 20, namespace: 'model' });
    const cache = tinyCache(device);
    const input = device.tensor([1], [1, 1, 1, 1]);
    simulator.configure({ failCommandBuffer: 1 });
    cache.append(input, input);
    const out = cache.attend(input);
    await expectRejection((async () => observe(cache, out))(), 'ERR_DEVICE');

    expectError(() => cache.append(input, input), 'ERR_DEVICE');
    expectError(() => input.toFloat32Array(), 'ERR_DEVICE');
    await expectRejection(prefixes.insert(cache, [1]), 'ERR_DEVICE');
    for (const handle of [out, input, cache, prefixes]) handle.dispose();
    expect(device.memory().usedBytes).toBe(0);
  });
});
