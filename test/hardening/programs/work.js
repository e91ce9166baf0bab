const { KVCache, openDevice } = require('metal-kv');

/** A device with a prefill queued on it, long enough to be under way when something else happens. */
function startPrefill() {
  const device = openDevice({ memoryLimit: 2 ** 27, threads: 2 });
  const tokens = device.backend === 'cpu' ? 1024 : 24;
  const cache = new KVCache(device, { kvHeads: 4, headDim: 64 });
  const input = device.tensor(new Float32Array(tokens * 256).fill(0.5), [1, tokens, 4, 64]);
  const prefill = () => {
    cache.reset();
    cache.append(input, input);
    return cache.attend(input);
  };
  return { device, prefill, out: prefill() };
}

module.exports = { startPrefill };
