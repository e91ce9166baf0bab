// Against what scripts/peers/record-configs.py recorded from transformers and from mlx-lm.

import { readFileSync } from 'node:fs';
import { isDeepStrictEqual } from 'node:util';

import { Decoder } from '../../lib/models/decoder';
import { ALIASES, FAMILIES } from '../../lib/models/families/table';
import { ropeFromConfig } from '../../lib/models/rope';
import { expectError } from '../support/errors';
import { turned } from '../support/reference';
import { DIFFERENCES, REFUSED, UNSHIFTABLE } from './differences';
import { planOf, recorded, unpack } from './plans';

const DTYPES = { float32: 'f32', float16: 'f16', bfloat16: 'bf16' };

/** It has an entry for each decoder layer, or two where that attends twice, and null for no cache. */
function asTransformersHasIt({ layers, decoderLayers }, state, describeLayer) {
  return decoderLayers.flatMap((index, layer) => {
    if (index === null || decoderLayers.indexOf(index) < layer) return [null];
    const attending = [layers[index]].flat().filter(({ kind }) => kind === 'kv' || kind === 'mla');
    return attending.length > 0 ? attending.map(describeLayer) : [state];
  });
}

/** A difference that is listed has to be there, so that the list stays true. */
function expectAgreement(subject, ours, theirs) {
  const listed = Object.values(DIFFERENCES).some((subjects) => subjects.includes(subject));
  const plain = JSON.parse(JSON.stringify(ours));
  if (listed) expect(isDeepStrictEqual(plain, theirs)).toBe(false);
  else expect(plain).toEqual(theirs);
}

describe('the config classes of transformers', () => {
  test.each(recorded('transformers'))('agree on $name', ({ name, config, dtype, ...layers }) => {
    const unnamed = config.model_type === 'gpt_oss' ? 'bf16' : 'f32';
    const ours = asTransformersHasIt(
      planOf(config),
      { kind: 'recurrent' },
      ({ kind, options }) => ({ kind, ...options }),
    );
    const theirs = unpack(layers).map((layer) =>
      layer && layer.kind !== 'recurrent' ? { ...layer, dtype: DTYPES[dtype] ?? unnamed } : layer,
    );
    expectAgreement(name, ours, theirs);
  });
});

/** Both peers keep a latent and a RoPE key as the keys and values of one head. */
function tokenShapes({ kind, options }) {
  if (kind === 'mla') return { keys: [1, options.kvLoraRank], values: [1, options.ropeHeadDim] };
  const { kvHeads, headDim, valueDim = headDim } = options;
  return { keys: [kvHeads, headDim], values: [kvHeads, valueDim] };
}

function asMlxHasIt(plan) {
  if (Array.isArray(plan)) return plan.map(asMlxHasIt);
  const { kind, options } = plan;
  if (kind === 'hidden') return { keys: [1, options.width], values: [1, 0] };
  if (kind === 'recurrent') {
    // The recording is of a model in bf16.
    const dtypeOf = (i) =>
      ([options.dtype].flat()[i] ?? options.dtype) === 'f32' ? 'float32' : 'bfloat16';
    return { states: options.shapes.map((shape, i) => [dtypeOf(i), ...shape]) };
  }
  const own = { ...tokenShapes(plan), window: options.window, chunkSize: options.chunkSize };
  const index = options.dsa && [1, options.dsa.headDim];
  return index ? [own, { keys: index, values: index }] : own;
}

describe('whole configs that mlx-lm has run', () => {
  /** That recording has no types of states, and an index key beside its latent. */
  function shapesOf(layer) {
    if (Array.isArray(layer)) return { ...layer[0], index: layer[1].keys };
    return layer.states ? { states: layer.states.map((state) => state.slice(1)) } : layer;
  }

  test.each(recorded('mlx-lm'))('keep their shapes: $name', ({ config, ...layers }) => {
    expect(planOf(config).layers.map(asMlxHasIt).map(shapesOf)).toEqual(unpack(layers));
  });
});

/** transformers keeps a chunk as it keeps a window. */
const withWindow = (plan) => ({
  ...tokenShapes(plan),
  window: plan.options.window ?? plan.options.chunkSize,
});

/** Where the recording puts a token, besides position 0. */
const POSITION = 1000;

/** The keys are whole numbers up to 999, so rounding alone may leave a value 1.3 off. */
const isTurnedBy = (rope, [before, after]) =>
  before.some(Boolean) &&
  (rope ? turned(before, before.length, rope, POSITION) : before).every(
    (value, i) => Math.abs(value - after[i]) < 2,
  );

const tiny = recorded('caches');
// Another recording, such as that of a folder of published configs, is checked if it is named.
const { METAL_KV_TEST_RECORDING: another } = process.env;

describe.each(another ? recorded('', another) : tiny)('$name', ({ name, config, ...peers }) => {
  if (name in REFUSED) {
    test('is refused', () => {
      expectError(() => planOf(config), 'ERR_UNSUPPORTED', REFUSED[name]);
    });
    return;
  }
  const ran = ['mlx', 'transformers'].filter((peer) => peers[peer]);
  const plan = () => planOf({ ...config, dtype: 'bfloat16' });

  test('was run by a peer', () => expectAgreement(`${name}: run`, plan() && ran.length > 0, true));

  if (ran.length === 0) return;

  test.each(ran)('has the caches that %s fills', (peer) => {
    const ours =
      peer === 'mlx'
        ? plan().layers.map(asMlxHasIt)
        : asTransformersHasIt(plan(), 'state', withWindow);
    expectAgreement(`${name}: ${peer}`, ours, unpack(peers[peer]));
  });

  for (const peer of ran.filter((each) => peers[each].turns)) {
    test(`turns keys as ${peer} does, or says why it cannot`, () => {
      const { decoderLayers } = plan();
      const keys = peers[peer].turns.flatMap((pair, i) =>
        pair ? [[peer === 'mlx' ? decoderLayers.indexOf(i) : i, pair]] : [],
      );
      const agreeing = () =>
        keys.map(([layer, pair]) => isTurnedBy(ropeFromConfig(config, layer), pair));
      const obstacle = Object.keys(UNSHIFTABLE).find((reason) =>
        UNSHIFTABLE[reason].includes(name),
      );
      if (obstacle) expectError(agreeing, 'ERR_UNSUPPORTED', new RegExp(obstacle));
      else
        expectAgreement(
          `${name}: ${peer} keys`,
          agreeing(),
          keys.map(() => true),
        );
    });
  }
});

test("at least 110 of mlx-lm's 126 types are accepted", () => {
  const types = tiny.filter(({ isMlxType }) => isMlxType);
  expect(types).toHaveLength(126);
  expect(types.filter(({ name }) => !(name in REFUSED)).length).toBeGreaterThanOrEqual(110);
});

test('the manual lists every type', () => {
  const manual = readFileSync(require.resolve('../../docs/models.md'), 'utf8');
  const types = [...FAMILIES.keys(), ...ALIASES.keys()].map((type) => type.replace(/_text$/, ''));
  expect(types.filter((type) => !manual.includes(`\`${type}\``))).toEqual([]);
});

test('every family was recorded', () => {
  const cases = [...tiny, ...recorded('transformers')].filter(({ name }) => !(name in REFUSED));
  const seen = new Set(cases.map(({ config }) => new Decoder(config).family.defaults));
  const unseen = [...FAMILIES].filter(([, { defaults }]) => !seen.has(defaults));
  // No peer has these. The models that they are built on stand in for them in a recording of a folder.
  expect(unseen.map(([type]) => type)).toEqual(['molmo', 'qwen3_asr_text', 'minicpmv']);
});
