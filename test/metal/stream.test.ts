// Opening a device, the life of command buffers, and what happens when Metal fails.

import { KVCache } from 'metal-kv';
import { describeSimulated, openBackend, simulator } from '../support/devices';
import { expectError } from '../support/errors';
import { take } from '../support/values';

/** A cache, and a token on the device to append to it. */
function workOn(device) {
  const cache = new KVCache(device, { kvHeads: 1, headDim: 4 });
  return { cache, token: device.tensor(Float32Array.of(1, 2, 3, 4), [1, 1, 1, 4]) };
}

describeSimulated('opening Metal', (open) => {
  test('compiles once, and makes only the pipelines that it runs', () => {
    simulator.resetCounters();
    open();
    const { libraries, pipelines, kernels } = simulator.counters();
    expect(libraries).toBe(1);
    expect(pipelines).toBe(Object.keys(kernels).length);
  });

  test('finds a device when there is no default one', () => {
    simulator.configure({ noDefaultDevice: true, name: 'Headless GPU' });
    expect(open().name).toBe('Headless GPU');
  });

  test.each([
    [{ noDevice: true }, 'ERR_UNSUPPORTED', /no Metal device$/],
    [{ hasUnifiedMemory: false }, 'ERR_UNSUPPORTED', /unified memory/],
    [{ compileError: 'no such type' }, 'ERR_DEVICE', /compile the shaders: .*no such type/],
    [{ pipelineError: 'out of registers' }, 'ERR_DEVICE', /kv_probe: .*out of registers/],
    [{ maxThreadsPerPipeline: 16 }, 'ERR_DEVICE', /only 16 threads/],
    [{ wrongKernel: 'kv_probe' }, 'ERR_DEVICE', /wrong answers/],
    [{ failCommandBuffer: 1 }, 'ERR_DEVICE', /GPU work failed/],
    [{ nilFrom: 'newBuffer' }, 'ERR_DEVICE', /workspace/],
    [{ nilFrom: 'newCommandQueue' }, 'ERR_DEVICE', /command queue/],
    [{ nilFrom: 'commandBuffer' }, 'ERR_DEVICE', /command buffer/],
    [{ nilFrom: 'computeCommandEncoder' }, 'ERR_DEVICE', /compute encoder/],
  ])('with %j names the cause, and leaks nothing', (settings, code, message) => {
    open().dispose();
    const before = simulator.live();
    simulator.configure(settings);
    expectError(() => open(), code, message);
    expect(simulator.live()).toEqual(before);
  });
});

describeSimulated('command buffers', (open) => {
  test('may be committed far faster than they run', async () => {
    const device = open();
    const { cache, token } = workOn(device);
    const before = device.stats().commandBuffers;
    const waits = Array.from({ length: 200 }, () => {
      cache.append(token, token);
      return device.finished();
    });
    await Promise.all(waits);
    expect(device.stats().commandBuffers - before).toBe(200);
    const { keys, values } = cache.fetch();
    expect([...take(keys), ...take(values)]).toEqual(Array(400).fill([1, 2, 3, 4]).flat());
    cache.dispose();
    token.dispose();
  });

  test('that fail end the device for good', async () => {
    using device = openBackend('metal');
    const { cache, token } = workOn(device);
    simulator.configure({ failCommandBuffer: 1 });
    cache.append(token, token);
    await expect(device.finished()).rejects.toMatchObject({ code: 'ERR_DEVICE' });
    expectError(() => cache.append(token, token), 'ERR_DEVICE', /GPU work failed/);
    expectError(() => token.toFloat32Array(), 'ERR_DEVICE', /GPU work failed/);
  });

  test('that are open when the device goes leave no object behind', () => {
    open().dispose();
    const before = simulator.live();
    const device = open();
    const { cache, token } = workOn(device);
    cache.append(token, token);
    device.dispose();
    expect(simulator.live()).toEqual(before);
  });
});
