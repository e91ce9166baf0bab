// Feeds each parser damaged inputs. Checksums are put right again where they would hide the rest.

const assert = require('node:assert');
const fs = require('node:fs');
const { tmpdir } = require('node:os');
const { join } = require('node:path');
const { PassThrough, Readable } = require('node:stream');
const { buffer: bytesOf } = require('node:stream/consumers');
const { crc32 } = require('node:zlib');
const kv = require('metal-kv');
const llama = require('metal-kv/llama');
const { loadMlxPromptCache } = require('metal-kv/mlx');
const { seal } = require('../../../../dist/prefix/stores/entry');
const { pick } = require('../../../support/random');
const { mutateBytes, mutateJson } = require('./mutate');

const FIXTURES = join(__dirname, '../../../fixtures');

function fixtures(folder, ending) {
  const names = fs.readdirSync(join(FIXTURES, folder), { recursive: true }).sort();
  return names
    .filter((name) => name.endsWith(ending))
    .map((name) => fs.readFileSync(join(FIXTURES, folder, name)));
}

/** A target with a device, which has to be empty at the end. */
const withDevice = (prepare) => async () => {
  const device = kv.openDevice({ memoryLimit: 2 ** 25 });
  const run = await prepare(device);
  return { run, finish: () => assert.strictEqual(device.memory().usedBytes, 0) };
};

/** A safetensors file with its JSON header changed. `reseal` gets the new header and the data. */
function mutateHeader(roll, file, reseal) {
  const end = 8 + file.readUInt32LE();
  const json = Buffer.from(
    JSON.stringify(mutateJson(roll, JSON.parse(file.toString('utf8', 8, end)))),
  );
  const header = Buffer.concat([Buffer.alloc(8), json]);
  header.writeUInt32LE(json.length);
  const data = Buffer.from(file.subarray(end));
  reseal?.(header, data);
  return Buffer.concat([header, data]);
}

/** Whatever loads has to be a cache that works. */
function useAndDispose(cache) {
  const fetchAll = (layer) => {
    if (layer.layers) layer.layers.forEach(fetchAll);
    else if (layer.offset > 0) layer.fetch()[Symbol.dispose]();
  };
  try {
    fetchAll(cache);
    cache.rewind(cache.offset - 1);
  } finally {
    cache.dispose();
  }
}

function hybridModel(device, tokens) {
  const layers = [
    new kv.KVCache(device, { kvHeads: 1, headDim: 32, dtype: 'q8', groupSize: 32 }),
    new kv.KVCache(device, { kvHeads: 1, headDim: 32, window: 5, sinks: 1, contiguous: true }),
    new kv.MLACache(device, { kvLoraRank: 32, ropeHeadDim: 32 }),
    new kv.RecurrentCache(device, { shapes: [[3]] }),
  ];
  const data = new Float32Array(tokens * 32).fill(1);
  for (const layer of layers.slice(0, 3)) layer.append(data, data);
  layers[3].update([data.subarray(0, 3)], tokens);
  return new kv.ModelCache(layers);
}

/** A path in a folder that lasts as long as this process. */
function scratchFile(name) {
  const folder = fs.mkdtempSync(join(tmpdir(), 'metal-kv-fuzz-'));
  process.on('exit', () => fs.rmSync(folder, { recursive: true }));
  return join(folder, name);
}

function llamaPairs() {
  const children = fs
    .readdirSync(join(FIXTURES, 'llama'))
    .filter((name) => name.endsWith('-child.bin'));
  return children.sort().map((name) => {
    const [child, state] = [name, name.replace('child', 'parent')].map((file) =>
      fs.readFileSync(join(FIXTURES, 'llama', file)),
    );
    return { child, parent: { id: 1, state } };
  });
}

const share = (child, parent) => llama.encodeDelta(child, parent, { minSavedBytes: 0 })?.delta;

module.exports = {
  llamaStates() {
    const pairs = llamaPairs();
    return {
      run(roll) {
        let { child, parent } = pick(roll, pairs);
        if (roll(2)) child = mutateBytes(roll, child);
        else parent = { id: 1, state: mutateBytes(roll, parent.state) };
        llama.inspectState(child);
        // With no delta, decoding the state itself has to be refused.
        assert.ok(child.equals(llama.decodeDelta(share(child, parent) ?? child, parent)));
      },
    };
  },

  llamaDeltas() {
    const pairs = llamaPairs().map((pair) => ({ ...pair, delta: share(pair.child, pair.parent) }));
    return {
      run(roll) {
        const { child, parent, delta } = pick(roll, pairs);
        const damaged = roll(50) ? mutateBytes(roll, delta) : delta;
        llama.inspectState(damaged);
        assert.ok(child.equals(llama.decodeDelta(damaged, parent)));
      },
    };
  },

  llamaImports: withDevice((device) => {
    const read = (name) => fs.readFileSync(join(FIXTURES, 'conversions', name));
    const states = fs
      .readdirSync(join(FIXTURES, 'conversions'))
      .filter((name) => name.endsWith('.bin'));
    const model = scratchFile('model.gguf');
    return async (roll) => {
      const name = pick(roll, states.sort());
      const inputs = [read(name), read(name.replace(/-.*/, '.gguf'))];
      const victim = roll(2);
      inputs[victim] = mutateBytes(roll, inputs[victim]);
      fs.writeFileSync(model, inputs[1]);
      useAndDispose((await llama.importLlamaState(device, inputs[0], { model })).cache);
    };
  }),

  cacheFiles: withDevice(async (device) => {
    const model = hybridModel(device, 40);
    const stream = new PassThrough();
    const [file] = await Promise.all([
      bytesOf(stream),
      kv.saveCache(model, stream, { metadata: { note: 'x' } }),
    ]);
    model.dispose();
    const reseal = (header, data) => data.writeUInt32LE(crc32(header));
    return async (roll) => {
      const bytes = roll(4) ? mutateHeader(roll, file, reseal) : mutateBytes(roll, file);
      useAndDispose((await kv.loadCache(device, Readable.from([bytes]))).cache);
    };
  }),

  mlxFiles: withDevice((device) => {
    const files = fixtures('mlx-lm', '.safetensors');
    const path = scratchFile('cache.safetensors');
    return async (roll) => {
      fs.writeFileSync(path, (roll(3) ? mutateHeader : mutateBytes)(roll, pick(roll, files)));
      useAndDispose((await loadMlxPromptCache(device, path)).cache);
    };
  }),

  storeEntries: withDevice(async (device) => {
    const entries = new Map();
    let alter = (value) => value;
    const store = {
      get: async (key) => entries.get(key) && alter(entries.get(key), key),
      set: async (key, value) => void entries.set(key, value),
      has: async (keys) => keys.map((key) => entries.has(key)),
      delete: async () => {},
    };
    const tokens = Array.from({ length: 301 }, (_, i) => i);
    async function serve(use) {
      const prefixes = new kv.PrefixCache(device, { maxBytes: 2 ** 24, namespace: 'fuzz', store });
      const model = hybridModel(device, 300);
      await use(prefixes, model).finally(() => prefixes.dispose());
      useAndDispose(model);
    }
    await serve((prefixes, model) => prefixes.insert(model, tokens).then(() => prefixes.flush()));
    return (roll) => {
      alter = (value, key) => {
        const damaged = roll(3) ? value : mutateBytes(roll, value);
        return damaged.length >= 16 && roll(2) ? seal(key, Buffer.from(damaged)) : damaged;
      };
      return serve(async (prefixes, model) => {
        const reused = await prefixes
          .restore(model, tokens)
          .catch(({ message }) => assert.fail(message));
        assert.ok(reused === model.offset && [0, 300].includes(reused));
      });
    };
  }),

  configs: withDevice((device) => {
    const configs = Object.values(JSON.parse(fixtures('configs', 'published.json')[0]));
    return (roll) => {
      const config = pick(roll, configs);
      const given = roll(4) ? mutateJson(roll, config) : mutateBytes(roll, JSON.stringify(config));
      useAndDispose(kv.ModelCache.fromConfig(device, given));
    };
  }),
};
