// Abandons an engine's memory to the collector, to a worker's end, and to the end of the process.
// Usage: node --expose-gc abandon.js ENGINE

const { once } = require('node:events');
const { setImmediate } = require('node:timers/promises');
const { isMainThread, parentPort, Worker } = require('node:worker_threads');
const { openDevice } = require('metal-kv');

const engine = require(process.argv[2]);
const device = openDevice();

/** A tensor that queued work writes, and memory that never becomes a tensor. */
function share() {
  const id = engine.allocate(device.handle, 64);
  const wrap = () => engine.wrap(device.handle, id, 64);
  engine.produce(device.handle, id, 0, 16, 0);
  return [device.wrap(wrap(), [16]), wrap()];
}

async function main() {
  share();
  for (let tries = 0; tries < 20 && engine.releases() < 2; tries++) {
    globalThis.gc();
    await setImmediate();
    device.synchronize();
  }
  console.log('collected:', engine.releases());

  const worker = new Worker(__filename, { argv: process.argv.slice(2) });
  await once(worker, 'message');
  await worker.terminate();
  console.log('after the worker:', engine.releases());
  globalThis.held = share();
}

if (isMainThread) {
  main();
} else {
  const held = share();
  parentPort.on('message', () => held).postMessage('shared');
}
