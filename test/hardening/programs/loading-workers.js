// Terminates workers, one after another, at moments around their loading of the addon.

const { once } = require('node:events');
const { isMainThread, parentPort, Worker, workerData } = require('node:worker_threads');

const WORKERS = 12;

async function main() {
  const { path } = require('../../../dist/device/addon').findAddon();
  const exitCodes = [];
  for (let i = 0; i < WORKERS; i++) {
    const worker = new Worker(__filename, { workerData: path });
    await once(worker, 'message');
    exitCodes.push(await worker.terminate());
  }
  console.log(JSON.stringify(exitCodes));
}

if (isMainThread) {
  main();
} else {
  // Loading it over and over makes it likely that the end comes in the middle of a load.
  for (let loads = 0; ; loads++) {
    process.dlopen({ exports: {} }, workerData);
    if (loads === 0) parentPort.postMessage('loading');
  }
}
