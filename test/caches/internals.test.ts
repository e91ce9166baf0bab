import { inspect } from 'node:util';
import { KVCache, ModelCache, PrefixCache } from 'metal-kv';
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
    expect(keysOf(model)).toEqual(['device', 'layers']);
    expect(keysOf(snapshot)).toEqual(['end', 'start']);
    expect(keysOf(tensor)).toEqual(['dtype', 'shape', 'size']);
    expect(keysOf(prefixes)).toEqual(['device', 'maxBytes', 'namespace']);
    expect(inspect(model.layers[0]).split('\n').length).toBeLessThan(20);
    expect(JSON.stringify(model).length).toBeLessThan(400);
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
