// Replays the attention of tiny models of transformers, as scripts/peers/record-attention.py recorded it.

import { readFileSync } from 'node:fs';
import { ModelCache } from 'metal-kv';

import { splitFile } from '../support/cache-files';
import { describeBackends } from '../support/devices';
import { fixturePath } from '../support/fixtures';
import { maxError, take } from '../support/values';

function recording(name) {
  const { metadata, tensors, data } = splitFile(
    readFileSync(fixturePath('attention', `${name}.safetensors`)),
  );
  /** Some tokens of a tensor as an input of one row, or undefined if there is no such tensor. */
  function tokensOf(key, start, end) {
    if (!tensors[key]) return undefined;
    const { shape, data_offsets: offsets } = tensors[key];
    const all = new Float32Array(Uint8Array.from(data.subarray(...offsets)).buffer);
    const size = shape[1] * shape[2];
    return {
      data: all.slice(start * size, end * size),
      shape: [1, end - start, shape[1], shape[2]],
    };
  }
  return { ...JSON.parse(metadata.model), tokensOf };
}

/** The largest error of any layer, when each step takes the tokens up to the next of `ends`. */
function replay(device, { config, image, tokensOf, ...options }, ends) {
  using model = ModelCache.fromConfig(device, config, { rewindSlack: 0 });
  let [start, worst] = [0, 0];
  for (const end of ends) {
    const hasImage = model.bidirectional && image[0] >= start && image[1] <= end;
    const bidirectional = hasImage ? [{ row: 0, start: image[0], end: image[1] }] : [];
    using step = model.beginStep({ lengths: [end - start], bidirectional });
    for (const layer of model.decoderLayers.keys()) {
      const [queries, keys, values, wanted] = ['queries', 'keys', 'values', 'output'].map((name) =>
        tokensOf(`${layer}.${name}`, start, end),
      );
      const cache = model.layerOf(layer);
      if (keys) cache.append(keys, values);
      const causal = model.bidirectional === 'images-in-windows' && !cache.window;
      worst = Math.max(
        worst,
        maxError(take(cache.attend(queries, { ...options, causal })), wanted.data),
      );
    }
    step.commit();
    start = end;
  }
  return worst;
}

describeBackends('attention', (open) => {
  describe.each(['gemma3n', 'gemma4', 'llama4', 'bloom'])('of a tiny %s', (name) => {
    test.each([
      ['in one prefill', [37]],
      ['in parts, and token by token', [3, 18, 19, 20, 21, 30, 31, 32, 33, 37]],
    ])("is transformers' %s", (_, ends) => {
      expect(replay(open(), recording(name), ends)).toBeLessThan(2e-5);
    });
  });

  test.each([
    [
      'gemma4',
      'its image',
      ({ config }) => ({ config: { ...config, use_bidirectional_attention: null } }),
    ],
    [
      'llama4',
      'its chunks',
      ({ config }) => ({ config: { ...config, attention_chunk_size: null } }),
    ],
    ['bloom', 'its slopes', () => ({ alibiSlopes: undefined })],
  ])('of %s differs without %s', (name, _, change) => {
    const model = recording(name);
    expect(replay(open(), { ...model, ...change(model) }, [37])).toBeGreaterThan(0.01);
  });
});
