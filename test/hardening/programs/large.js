// Fills a cache past 4 GiB and 2^31 elements, and reports what it has at its far end.
// Usage: node large.js paged|contiguous

const { KVCache, openDevice } = require('metal-kv');

const DIM = 1024;
const CHUNK = 8192;
// Keys take 2 KiB a token, so they alone pass both marks.
const TOKENS = 2 ** 21 + CHUNK;

const device = openDevice({ memoryLimit: 6 * 2 ** 30 });
const contiguous = process.argv[2] === 'contiguous';
const cache = new KVCache(device, {
  kvHeads: 1,
  headDim: DIM,
  valueDim: 2,
  contiguous,
  maxTokens: TOKENS + 1,
});

const zeros = (dim) => ({
  data: new Uint16Array(CHUNK * dim),
  shape: [1, CHUNK, 1, dim],
  dtype: 'f16',
});
const chunk = [zeros(DIM), zeros(2)];
while (cache.offset < TOKENS) cache.append(...chunk);

const key = device.tensor(new Float32Array(DIM).fill(2), [1, 1, 1, DIM]);
cache.append(key, device.tensor([3, 4], [1, 1, 1, 2]));
const last = cache.fetch({ start: TOKENS - 1 });
const { buffer, keyOffset } = cache.locate(TOKENS);
// Simulating attention over two million tokens would take hours.
const simulated = device.backend === 'metal' && process.platform !== 'darwin';

console.log(
  JSON.stringify({
    gibibytes: cache.byteLength / 2 ** 30,
    keys: [0, 2 * DIM - 1].map((index) => last.keys.toFloat32Array()[index]),
    values: Array.from(last.values.toFloat32Array()),
    located: buffer.readInto(new Uint16Array(1), keyOffset)[0],
    attended: simulated ? null : Array.from(cache.attend(key).toFloat32Array()),
  }),
);
