// peers.test.ts holds every family's RoPE against the keys that its model computes.

import { ropeFromConfig } from '../../lib/models/rope';
import { expectError } from '../support/errors';

const LLAMA = { model_type: 'llama', num_hidden_layers: 2, head_dim: 4, rope_theta: 100 };
const LINEAR = { rope_type: 'linear', factor: 2 };

const frequenciesOf = (config, layer?) => Array.from(ropeFromConfig(config, layer).frequencies);

test.each([
  [{}, [1, 0.1]],
  [{ rope_scaling: LINEAR }, [0.5, 0.05]],
  [{ rope_scaling: { type: 'linear', factor: 2 } }, [0.5, 0.05]],
  [{ rope_parameters: { ...LINEAR, rope_theta: 25 } }, [0.5, 0.1]],
  [{ rope_parameters: { rope_type: 'default' }, rope_scaling: LINEAR }, [0.5, 0.05]],
  [{ rope_scaling: { full_attention: LINEAR } }, [0.5, 0.05]],
  [{ per_layer_config: { 0: { rope_theta: 25 } } }, [1, 0.2]],
])('finds the parameters in %j', (fields, wanted) => {
  expect(frequenciesOf({ ...LLAMA, ...fields })).toEqual(
    wanted.map((each) => expect.closeTo(each, 12)),
  );
});

test("follows mlx-lm's rope_traditional", () => {
  expect(ropeFromConfig({ ...LLAMA, rope_traditional: true }).interleaved).toBe(true);
});

test.each([
  ['a recurrent layer', { model_type: 'qwen3_5' }, 0],
  ['a layer with no cache', { model_type: 'nemotron_h' }, 1],
  ['a full layer of Llama 4', { model_type: 'llama4_text' }, 3],
  ['a model with ALiBi', { model_type: 'mpt' }, 0],
])('gives null for %s', (_, config, layer) => {
  expect(ropeFromConfig(config, layer)).toBeNull();
});

test.each([
  [
    { rope_scaling: { type: 'dynamic', factor: 2 } },
    /rope_scaling.type is 'dynamic'.*as the sequence grows/,
  ],
  [{ rope_scaling: { type: 'yarn', long_factor: [1, 2] } }, /as the sequence grows/],
  [{ model_type: 'qwen', use_dynamic_ntk: true }, /use_dynamic_ntk is true/],
  [{ rope_scaling: { type: 'default', mrope_section: [1, 1] } }, /M-RoPE/],
  [{ rope_parameters: { rope_type: 'axial' } }, /rope_parameters.rope_type is 'axial'/],
  [
    { partial_rotary_factor: 0.5 },
    /partial_rotary_factor is 0.5, which this model_type does not read/,
  ],
  [{ per_layer_config: { 0: { rope_scaling: LINEAR } } }, /per_layer_config.0.rope_scaling/],
  [{ architectures: ['CohereForCausalLM'] }, /'CohereForCausalLM', whose RoPE need not be Llama's/],
])('refuses what a shift cannot get right: %j', (fields, message) => {
  expectError(() => ropeFromConfig({ ...LLAMA, ...fields }), 'ERR_UNSUPPORTED', message);
});

test.each([
  [{ rope_theta: 0 }, /positive number for config.rope_theta/],
  [{ rope_scaling: { type: 'linear' } }, /factor, received undefined/],
  [{ head_dim: 5 }, /even number/],
  [{ head_dim: 2 ** 40 }, /even number from 2 to 65536/],
  [{ rope_scaling: 'yarn' }, /an object for config.rope_scaling/],
])('refuses a wrong value by name: %j', (fields, message) => {
  expectError(() => ropeFromConfig({ ...LLAMA, ...fields }), 'ERR_INVALID_ARGUMENT', message);
});

test('refuses a layer that the model lacks', () => {
  expectError(() => ropeFromConfig(LLAMA, 2), 'ERR_OUT_OF_RANGE', /layer/);
});
