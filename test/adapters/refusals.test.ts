import { PrefixCache } from 'metal-kv';
import { withPrefixCache } from 'metal-kv/transformers';
import { trackDevices } from '../support/devices';
import { expectError } from '../support/errors';
import { decoderInputs, FakeModel, stateInput } from './fake-peer';

const open = trackDevices();
const newPrefixes = () => new PrefixCache(open('cpu'), { maxBytes: 2 ** 20, namespace: 'toy' });

const KEY = 'past_key_values.0.key';
const value = stateInput('past_key_values.0.value');
const keyOfShape = (...shape) => [{ ...stateInput(KEY), shape }, value];

test.each([
  ['lfm2', /'past_conv.0' is not keys/, [...decoderInputs(), { name: 'past_conv.0' }]],
  [
    'llama',
    /merged graph \('use_cache_branch'/,
    [...decoderInputs(), { name: 'use_cache_branch' }],
  ],
  ['gpt_bigcode', /'past_key_values.0.key_value'/, [stateInput('past_key_values.0.key_value')]],
  ['bloom', /not \[batch, heads, tokens, dim\]/, keyOfShape('batch_size x num_heads', 64, 'past')],
  ['static', /not \[batch, heads, tokens, dim\]/, keyOfShape('batch_size', 2, 128, 32)],
  ['vague', /not \[batch, heads, tokens, dim\]/, keyOfShape('batch_size', 2, 'past', 'dim')],
  ['int8', /is int8, not float32/, [stateInput(KEY, 'int8'), value]],
  ['lopsided', /differ in their heads/, [stateInput(KEY, 'float32', 4), value]],
  ['mixed', /differ in their heads or type/, [stateInput(KEY, 'float16'), value]],
  ['keyless', /no input 'past_key_values.0.key'/, [value]],
  ['bert', /takes no past_key_values/, [{ name: 'input_ids' }]],
])('a %s graph is refused by name', (model_type, why, inputs) => {
  const model = new FakeModel({ inputs, config: { model_type } });
  const message = new RegExp(`'${model_type}' model: .*${why.source}`);
  expectError(() => withPrefixCache(model, newPrefixes()), 'ERR_UNSUPPORTED', message);
});

test('encoders, images, WebGPU and older releases of the peer are refused', () => {
  const refused = (model, why) =>
    expectError(() => withPrefixCache(model, newPrefixes()), 'ERR_UNSUPPORTED', why);
  const withSessions = (sessions) => Object.assign(new FakeModel(), { sessions });
  refused(new FakeModel({ config: { is_encoder_decoder: true } }), /not one decoder/);
  refused(withSessions({ vision_encoder: {}, decoder_model_merged: {} }), /has vision_encoder/);
  refused(new FakeModel({ device: 'webgpu' }), /'webgpu'/);
  refused(withSessions({ model: {} }), /4 or later/);
});

test('a model that gives back other positions than it was given is refused, and stores nothing', async () => {
  using prefixes = newPrefixes();
  const model = new FakeModel();
  const input_ids = model.tokens([1, 2, 3]);
  const generated = await model.generate({ input_ids, return_dict_in_generate: true });
  model.generate = async () => ({ ...generated, sequences: model.tokens(Array(9).fill(1)) });
  await expect(withPrefixCache(model, prefixes).generate({ input_ids })).rejects.toMatchObject({
    code: 'ERR_UNSUPPORTED',
    message: expect.stringContaining(`after 8 tokens, '${KEY}' is [ 1, 2, 6, 32 ]`),
  });
  expect(prefixes.stats().entries).toBe(0);
});

test('bad arguments are refused before the model runs', async () => {
  const prefixes = newPrefixes();
  const model = new FakeModel();
  const refused = (args, why) =>
    expectError(() => withPrefixCache(...args), 'ERR_INVALID_ARGUMENT', why);
  refused([undefined, prefixes], /transformers.js model/);
  refused([{ model }, prefixes], /a pipeline's `model`/);
  refused([model, {}], /a PrefixCache/);
  refused([model, prefixes, { window: 8 }], /Unknown option 'window'/);
  refused([model, prefixes, { dtype: 'fp16' }], /dtype/);
  refused([model, prefixes, { dtype: 'q8' }], /use groupSize: 32/);

  const wrapped = withPrefixCache(model, prefixes);
  for (const prefix_cache of [{ salt: 1 }, { onRestore: 1 }, { sault: 'a' }, 'a']) {
    const call = wrapped.generate({ input_ids: model.tokens([1]), prefix_cache });
    await expect(call).rejects.toMatchObject({ code: 'ERR_INVALID_ARGUMENT' });
  }
  expect(model.calls).toEqual([]);
  prefixes.dispose();
  expectError(() => withPrefixCache(model, prefixes), 'ERR_DISPOSED');
});
