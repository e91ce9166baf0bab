// Against what scripts/peers/record-configs.py recorded from transformers and from mlx-lm.

import { readFileSync } from 'node:fs';

import { FAMILIES } from '../../lib/models/families';
import { layersFromConfig } from '../../lib/models/layers';
import { fixturePath } from '../support/fixtures';

function recorded(peer) {
  const path = fixturePath(`configs/${peer}.json`);
  return JSON.parse(readFileSync(path, 'utf8')).map(({ distinct, order, ...rest }) => ({
    ...rest,
    layers: [...order].map((digit) => distinct[digit]),
  }));
}

describe('the config classes of transformers', () => {
  const cases = recorded('transformers');
  const DTYPES = { float32: 'f32', float16: 'f16', bfloat16: 'bf16' };

  test.each(cases)('agree on $name', ({ config, dtype, layers }) => {
    const unnamed = config.model_type === 'gpt_oss' ? 'bf16' : 'f32';
    const plans = layersFromConfig(config).map(({ kind, options }) =>
      kind === 'recurrent' ? { kind } : { kind, ...options },
    );
    expect(plans).toEqual(
      layers.map((layer) =>
        layer.kind === 'recurrent' ? layer : { ...layer, dtype: DTYPES[dtype] ?? unnamed },
      ),
    );
  });

  test('were asked for the defaults of every family', () => {
    const names = cases.map(({ name }) => name);
    for (const type of FAMILIES.keys()) expect(names).toContain(`${type} by default`);
  });
});

describe('the caches that mlx-lm fills', () => {
  /** It keeps a latent and a RoPE key as the keys and values of one head. */
  function asMlxHasIt({ kind, options }) {
    if (kind === 'recurrent') return { states: options.shapes };
    if (kind === 'mla') {
      const index = options.dsa && [1, options.dsa.headDim];
      return { keys: [1, options.kvLoraRank], values: [1, options.ropeHeadDim], index };
    }
    const shape = [options.kvHeads, options.headDim];
    return { keys: shape, values: shape, window: options.window };
  }

  test.each(recorded('mlx-lm'))('have the same shapes for $name', ({ config, layers }) => {
    expect(layersFromConfig(config).map(asMlxHasIt)).toEqual(layers);
  });
});
