// Calls the addon as lib/ never would: with packets that are a little wrong, and with any arguments.

const assert = require('node:assert');
const { KVCache, MLACache, openDevice } = require('metal-kv');
const { loadAddon } = require('../../../../dist/device/addon');
const { contextOf } = require('../../../../dist/device/device');
const { BLOCK } = require('../../../../dist/device/tensor');
const { pick } = require('../../../support/random');
const { mutateNumber, ODD_VALUES } = require('./mutate');

const addon = loadAddon();
const ones = (...shape) => ({
  data: new Float32Array(shape.reduce((a, b) => a * b)).fill(1),
  shape,
});

/** Uses every operation. Nothing is disposed, so that the buffers stay. */
function exercise(device) {
  const onDevice = (...shape) => device.tensor(ones(...shape).data, shape, 'f16');
  const rings = [{}, { window: 4, sinks: 1, rewindSlack: 2, contiguous: true }];
  for (const options of [...rings, { dtype: 'q4', valueDtype: 'q8', groupSize: 32 }]) {
    const cache = new KVCache(device, { kvHeads: 2, headDim: 32, ...options });
    cache.append(ones(2, 9, 2, 32), onDevice(2, 9, 2, 32));
    cache.fork().append(onDevice(2, 1, 2, 32), onDevice(2, 1, 2, 32));
    cache.attend(ones(2, 1, 4, 32), { softcap: 9, sinkLogits: [1, 2, 3, 4] }).toFloat32Array();
    cache.attend(onDevice(2, 3, 2, 32));
    cache.fetch({ layout: 'BHTD' });
  }
  for (const options of [{}, { dtype: 'q4', valueDtype: 'q8', groupSize: 32, rotate: true }]) {
    const cache = new KVCache(device, { kvHeads: 2, headDim: 64, ...options });
    cache.append(onDevice(1, 14, 2, 64), onDevice(1, 14, 2, 64));
    cache.discard(1, 2, { rope: { frequencies: [1, 0.1], offset: 2 } });
    cache.fetch();
  }
  const mla = new MLACache(device, { kvLoraRank: 8, ropeHeadDim: 2, dsa: { headDim: 4 } });
  void mla.warmUp({ queryHeads: 2 });
  mla.append(ones(1, 9, 8), ones(1, 9, 2), ones(1, 9, 4));
  const indices = mla.selectTopK(ones(1, 2, 2, 4), ones(1, 2, 2), 3);
  mla.attend(ones(1, 2, 2, 8), ones(1, 2, 2, 2), { scale: 1, indices });

  const shapes = [
    { parents: [[-1, 0, 0], null] },
    { bidirectional: [{ row: 0, start: 1, end: 3 }] },
  ];
  for (const shape of shapes) {
    const packed = new MLACache(device, { kvLoraRank: 8, ropeHeadDim: 2, dsa: { headDim: 4 } });
    const step = packed.beginStep({ lengths: [3, 1], ...shape });
    packed.append(ones(1, 4, 8), ones(1, 4, 2), ones(1, 4, 4));
    const best = packed.selectTopK(ones(1, 4, 2, 4), ones(1, 4, 2), 2);
    for (const options of [{ indices: best }, { dtype: 'f16' }]) {
      packed.attend(ones(1, 4, 2, 8), ones(1, 4, 2, 2), { scale: 1, ...options });
    }
    step.commit([[0, 2], 1].map((path) => (shape.parents ? path : 1)));
  }
  contextOf(device).driver.prefault([
    { block: indices[BLOCK], offset: 0, bytes: indices.byteLength },
  ]);
}

function recordPackets(device) {
  const calls = [];
  const { run, upload, download, prefault, prepare } = addon;
  const originals = { run, upload, download, prefault, prepare };
  for (const [name, entry] of Object.entries(originals)) {
    addon[name] = (handle, packet, length, ...arrays) => {
      calls.push({ name, fields: Array.from(packet.subarray(0, length)), arrays });
      return entry(handle, packet, length, ...arrays);
    };
  }
  exercise(device);
  Object.assign(addon, originals);
  return calls;
}

function assertNoViolations() {
  assert.deepStrictEqual(addon.simulator?.violations() ?? [], []);
}

function packets() {
  const device = openDevice({ memoryLimit: 2 ** 23, pageTokens: 4, threads: 2 });
  const calls = recordPackets(device);
  return {
    async run(roll) {
      const { name, fields, arrays } = pick(roll, calls);
      const changed = fields.slice();
      for (let edits = 1 + roll(3); edits > 0; edits--) {
        // A size stands in several places, and is only accepted if it changes in all of them.
        const at = roll(changed.length);
        const [from, to] = [changed[at], mutateNumber(roll, changed[at])];
        const everywhere = roll(3) === 0;
        changed.forEach(
          (value, i) => (i === at || (everywhere && value === from)) && (changed[i] = to),
        );
      }
      const length = roll(20) === 0 ? roll(changed.length + 2) : changed.length;
      await addon[name](device.handle, Float64Array.from(changed), length, ...arrays);
      addon.synchronize(device.handle);
    },
    finish: assertNoViolations,
  };
}

function entryPoints() {
  const open = () => addon.open(process.env.METAL_KV_BACKEND ?? 'cpu', 1, 16384, 16384);
  const names = Object.keys(addon).filter((name) => typeof addon[name] === 'function');
  const detached = new Float64Array(8);
  structuredClone(detached, { transfer: [detached.buffer] });
  const arrays = [detached, new Float64Array(40).fill(1), new Uint8Array(7), new BigInt64Array(2)];
  const junk = [
    ...ODD_VALUES,
    ...arrays,
    undefined,
    1n,
    Symbol(),
    () => {},
    'cpu',
    new ArrayBuffer(8),
  ];
  let handle = open();
  const handles = [addon.bufferHandle(handle, addon.allocate(handle, 16384))];
  return {
    async run(roll) {
      const name = pick(roll, names);
      const any = () =>
        pick(roll, [
          pick(roll, junk),
          pick(roll, handles),
          roll(3),
          mutateNumber(roll, 16384) % 2 ** 20,
        ]);
      const args = [roll(4) ? handle : any(), ...Array.from({ length: roll(5) }, any)];
      await addon[name](...args);
      if (name !== 'close' || roll(4)) return;
      addon.close(handle);
      handles[1] = handle;
      handle = open();
    },
    finish: assertNoViolations,
  };
}

module.exports = { packets, entryPoints };
