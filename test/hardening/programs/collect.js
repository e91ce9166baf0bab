// Forgets one handle of each kind, and then whole devices, and reports the memory before and after.

const { setTimeout } = require('node:timers/promises');
const { KVCache, ModelCache, openDevice, PrefixCache } = require('metal-kv');

const MiB = 2 ** 20;
const data = new Float32Array(16 * MiB).fill(1);

async function forgetHandles(device) {
  const model = new ModelCache([new KVCache(device, { kvHeads: 1, headDim: 64 })]);
  model.initialize(1, 1000);
  model.layers[0].append(data.subarray(0, 6400), data.subarray(0, 6400));
  model.layers[0].fetch();
  model.snapshot().split(50);
  model.fork().prepareSnapshots([200]);
  const prefixes = new PrefixCache(device, { maxBytes: MiB, namespace: 'forgotten' });
  await prefixes.insert(model, new Uint32Array(100));
  return device.memory().usedBytes;
}

function forgetDevices() {
  const tensors = Array.from({ length: 4 }, () => openDevice().tensor(data, [data.length]));
  return tensors.length && process.memoryUsage.rss();
}

async function collect() {
  for (let round = 0; round < 10; round++) {
    globalThis.gc();
    await setTimeout(5);
  }
}

async function main() {
  const device = openDevice();
  const { reservedBytes } = device.memory();
  const usedBefore = await forgetHandles(device);
  await collect();
  device.releaseIdleMemory();
  const after = device.memory();
  const residentBefore = forgetDevices();
  await collect();
  const freedMiB = (residentBefore - process.memoryUsage.rss()) / MiB;
  const leftOver = after.usedBytes + after.reservedBytes - reservedBytes;
  console.log(JSON.stringify({ usedBefore, leftOver, freedMiB }));
}

main();
