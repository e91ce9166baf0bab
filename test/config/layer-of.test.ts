import { KVCache, loadCache, ModelCache, ropeFromConfig } from 'metal-kv';

import { bytesOf, splitFile, streamOf } from '../support/cache-files';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { fixturePath } from '../support/fixtures';
import { contentsOf, feed, randomly } from '../support/plans';
import { seeded } from '../support/random';
import { turned } from '../support/reference';
import { maxError } from '../support/values';

const SIZES = { hidden_size: 16, num_attention_heads: 2, num_key_value_heads: 1, head_dim: 8 };
const GEMMA = {
  ...SIZES,
  model_type: 'gemma4_text',
  num_hidden_layers: 5,
  num_kv_shared_layers: 2,
  global_head_dim: 8,
  layer_types: ['sliding', 'full', 'sliding', 'sliding', 'full'].map((type) => `${type}_attention`),
  use_bidirectional_attention: 'vision',
};
const REMOVED = {
  ...SIZES,
  model_type: 'nemotron-nas',
  num_hidden_layers: 2,
  block_configs: [{ attention: { no_op: true } }, { attention: { n_heads_in_group: 2 } }],
};

function merged(model) {
  const batch = model.makeEmptyBatch();
  batch.mergeRows([model, model]);
  return batch;
}

const indicesOf = (model) =>
  model.decoderLayers.map((_, layer) => model.layers.indexOf(model.layerOf(layer)));

describeBackends('model.layerOf', (open) => {
  const caches = (count, device = open()) =>
    Array.from({ length: count }, () => new KVCache(device, { kvHeads: 1, headDim: 2 }));

  test('gives a layer that shares the last cache of its type, and one without a cache null', () => {
    using gemma = ModelCache.fromConfig(open(), GEMMA);
    expect([gemma.layers.length, indicesOf(gemma)]).toEqual([3, [0, 1, 2, 2, 1]]);
    using removed = ModelCache.fromConfig(open(), REMOVED);
    expect(removed.layerOf(0)).toBeNull();
    expect(removed.layerOf(1)).toBe(removed.layers[0]);
  });

  test('gives a layer with two caches a model of both', () => {
    using model = ModelCache.fromConfig(open(), { model_type: 'falcon_h1', num_hidden_layers: 2 });
    expect(model.layerOf(1).layers.map(({ kind }) => kind)).toEqual(['recurrent', 'kv']);
  });

  test('is the order of the layers, unless a model is told another', () => {
    using plain = new ModelCache(caches(2));
    using told = new ModelCache(caches(2), { decoderLayers: [1, null, 0, 1] });
    expect([indicesOf(plain), indicesOf(told)]).toEqual([
      [0, 1],
      [1, -1, 0, 1],
    ]);
    expectError(() => plain.layerOf(2), 'ERR_OUT_OF_RANGE', /layer/);
  });

  test.each([
    [{ decoderLayers: [0, 2] }, 'ERR_OUT_OF_RANGE', /decoderLayers\[1\]/],
    [{ decoderLayers: [0, 0] }, 'ERR_INVALID_ARGUMENT', /a layer for each of the 2 caches/],
    [{ decoderLayers: new Array(2 ** 30) }, 'ERR_INVALID_ARGUMENT', /length of decoderLayers/],
    [{ bidirectional: true }, 'ERR_INVALID_ARGUMENT', /bidirectional/],
  ])('refuses wrong options, and leaves the layers free (%#)', (options, code, message) => {
    const layers = caches(2);
    expectError(() => new ModelCache(layers, options), code, message);
    new ModelCache(layers).dispose();
  });

  test.each([
    ['a fork', (model) => model.fork()],
    ['a row', (model) => model.extractRow(0)],
    ['a merge', merged],
    [
      'a file',
      async (model) => (await loadCache(model.device, streamOf(await bytesOf(model)))).cache,
    ],
  ])('holds in %s, also for a model in a model', async (_, copyOf) => {
    const device = open();
    const inner = [REMOVED, GEMMA].map((config) => ModelCache.fromConfig(device, config));
    using model = new ModelCache(inner, { decoderLayers: [1, 0] });
    feed(model, 3, randomly(seeded(1)));
    using copy = await copyOf(model);
    expect([copy, ...copy.layers].map(indicesOf)).toEqual([
      [1, 0],
      [-1, 0],
      [0, 1, 2, 2, 1],
    ]);
    expect(copy.layers.map(({ bidirectional }) => bidirectional)).toEqual([
      null,
      'images-in-windows',
    ]);
  });

  test('is no part of the geometry, so a snapshot passes between models that differ in it', () => {
    const device = open();
    using plain = new ModelCache(caches(2, device));
    using told = new ModelCache(caches(2, device), { decoderLayers: [0, 1, 1] });
    feed(plain, 3, randomly(seeded(1)));
    using snapshot = plain.snapshot();
    told.restore(snapshot);
    expect(contentsOf(told.layerOf(2))).toEqual(contentsOf(plain.layers[1]));
  });

  test('takes version 2 of the cache file only where layers and caches differ', async () => {
    const versionOf = async (config) => {
      using model = ModelCache.fromConfig(open(), config);
      return splitFile(await bytesOf(model)).metadata['metal-kv.version'];
    };
    expect([await versionOf({ model_type: 'gemma3' }), await versionOf(GEMMA)]).toEqual(['1', '2']);
  });

  test('is read from the golden file', async () => {
    using model = (await loadCache(open(), fixturePath('golden/cache-v2-models.safetensors')))
      .cache;
    expect([indicesOf(model), model.bidirectional, model.offset]).toEqual([
      [0, 1, 2, 2, 1],
      'images-in-windows',
      2,
    ]);
  });

  test.each([GEMMA, REMOVED])(
    'lets discard take a RoPE for each layer of $model_type',
    (config) => {
      using model = ModelCache.fromConfig(open(), config);
      feed(model, 5, randomly(seeded(1)));
      const last = model.decoderLayers.length - 1;
      const [keys] = contentsOf(model.layerOf(last));
      model.discard(0, 3, { rope: model.decoderLayers.map((_, i) => ropeFromConfig(config, i)) });
      const wanted = turned(keys.slice(3 * 8), 8, ropeFromConfig(config, last), -3);
      expect(maxError(contentsOf(model.layerOf(last))[0], wanted)).toBeLessThan(1e-5);
    },
  );
});
