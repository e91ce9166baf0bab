import { inspect } from 'node:util';
import { Cache, Handle, KVCache, LayerCache, ModelCache, PrefixCache, TokenCache } from 'metal-kv';
import { filled, labels, write } from '../support/counting';
import { describeBackends } from '../support/devices';

describeBackends('internals stay hidden', (open) => {
  test('handles print and serialize only what is public', () => {
    const device = open();
    using model = new ModelCache([filled(device, 2)]);
    using snapshot = model.snapshot();
    using tensor = device.tensor([1, 2], [2]);
    using prefixes = new PrefixCache(device, { maxBytes: 0, namespace: 'a' });
    const keysOf = (handle) => Reflect.ownKeys(handle).sort();

    expect(keysOf(device)).toEqual(['backend', 'name']);
    expect(keysOf(model)).toEqual(['decoderLayers', 'device', 'layers']);
    expect(keysOf(snapshot)).toEqual(['end', 'start']);
    expect(keysOf(tensor)).toEqual(['dtype', 'shape', 'size']);
    expect(keysOf(prefixes)).toEqual(['device', 'maxBytes', 'namespace']);
    expect(JSON.stringify(model).length).toBeLessThan(400);
  });

  test('a handle prints as one short line, also when it can no longer be used', () => {
    const layer = new KVCache(open(), { kvHeads: 1, headDim: 1, window: 8 });
    using model = new ModelCache([layer]);
    write(layer, [1, 2]);
    expect(inspect(layer)).toBe(
      "KVCache { kvHeads: 1, headDim: 1, dtype: 'f16', window: 8, batchSize: 1, offset: 2 }",
    );
    expect(inspect(model)).toBe('ModelCache { layers: 1, batchSize: 1, offset: 2 }');
    expect(inspect({ layer }, { depth: 0 })).toBe('{ layer: [KVCache] }');
    layer.dispose();
    expect(inspect(layer)).toBe('KVCache { disposed: true }');
    expect(inspect(model)).toContain('batchSize: 0');
  });

  test('a subclass may give its members any name that is not public', () => {
    class Named extends KVCache {
      layer = 3;
      context = 'chat';
      options = null;
      geometry = 'flat';
      leaves = [];
      assertLive = null;
      spawn = null;
      capture = null;
    }
    using cache = new Named(open(), { kvHeads: 1, headDim: 1 });
    write(cache, [1, 2]);
    using fork = cache.fork();
    expect([labels(fork), fork.layer]).toEqual([[[1, 2]], 3]);
  });
});

test.each([Handle, Cache, LayerCache, TokenCache])('a base class refuses new: %p', (Base) => {
  const message = expect.stringContaining(`${Base.name} cannot be made with new`);
  for (const args of [[], [{}, { kvHeads: 1, headDim: 1 }]]) {
    expect(() => new Base(...args)).toThrow(
      expect.objectContaining({ code: 'ERR_INVALID_ARGUMENT', message }),
    );
  }
});
