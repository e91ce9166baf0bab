// `metal-kv convert`, which has to agree with loading a file onto a device and saving it again.

import * as fs from 'node:fs';

import { loadCache, saveCache } from 'metal-kv';
import { importLlamaState } from 'metal-kv/llama';
import { loadMlxPromptCache, saveMlxPromptCache } from 'metal-kv/mlx';

import { convertFile } from '../../lib/formats/convert';
import { metalKv, NO_ADDON } from '../cli/run';
import { expectSameBytes, withBitFlipped } from '../support/bytes';
import { trackDevices } from '../support/devices';
import { expectRejection } from '../support/errors';
import { fixturePath } from '../support/fixtures';
import { build, feed, randomly } from '../support/plans';
import { seeded } from '../support/random';
import { listing, useScratchDirectory } from '../support/scratch';
import { modelOf, PROMPT, recorded } from './conversions';

const scratch = useScratchDirectory();
const open = trackDevices();
const read = (name) => fs.readFileSync(scratch(name));
const convert = (input, to, options = {}, output = scratch('out')) =>
  convertFile(input, output, { to, metadata: {}, rotated: true, ...options });

/** Checks that converting `input` gives the files that saving `cache` does. */
async function expectSameAsSaving(input, cache, metadata, options = {}) {
  for (const [to, save] of [
    ['metal-kv', saveCache],
    ['mlx', saveMlxPromptCache],
  ] as const) {
    await save(cache, scratch('saved'), { metadata });
    await convert(input, to, options);
    expectSameBytes(read('out'), read('saved'));
  }
}

test.each(['llama-transposed.bin', 'gemma3-server-q8_0.bin'])('converts %s', async (state) => {
  const options = { model: modelOf(state) };
  using cache = (await importLlamaState(open('cpu'), recorded(state), options)).cache;
  await expectSameAsSaving(recorded(state), cache, { tokens: JSON.stringify(PROMPT) }, options);
});

test.each(['0.32/batch', '0.32/quantized', '0.31/rotating-wrapped-keep4', '0.31/cache-list'])(
  "converts mlx-lm's %s",
  async (name) => {
    const input = fixturePath('mlx-lm', `${name}.safetensors`);
    const { cache, metadata } = await loadMlxPromptCache(open('cpu'), input);
    using owned = cache;
    await expectSameAsSaving(input, owned, metadata);
  },
);

describe('a file of saveCache', () => {
  const heads = { kind: 'kv', kvHeads: 2, headDim: 64 };
  const plan = [
    { ...heads, dtype: 'f32', maxTokens: 5000 },
    { ...heads, window: 40, sinks: 3 },
    [
      { kind: 'recurrent', shapes: [[3], [2, 2]] },
      { ...heads, dtype: 'q4' },
    ],
  ];

  async function saved(tokens) {
    const cache = build(open('cpu'), plan);
    if (tokens > 0) feed(cache, tokens, randomly(seeded(1)));
    await saveCache(cache, scratch('in'), { metadata: { note: 'kept' } });
    return cache;
  }

  test.each([0, 4500])('of %i tokens is converted', async (tokens) => {
    using cache = await saved(tokens);
    await expectSameAsSaving(scratch('in'), cache, { note: 'kept' });
  });

  test('with rows of different lengths is converted', async () => {
    const { cache } = await loadMlxPromptCache(
      open('cpu'),
      fixturePath('mlx-lm/0.32/batch.safetensors'),
    );
    using owned = cache;
    await saveCache(owned, scratch('in'));
    await expectSameAsSaving(scratch('in'), owned, {});
  });

  test('that is damaged is refused', async () => {
    (await saved(50)).dispose();
    fs.writeFileSync(scratch('in'), withBitFlipped(read('in'), 20_000));
    await expectRejection(convert(scratch('in'), 'mlx'), 'ERR_CORRUPT', /checksum/);
  });

  test.each(['mlx', 'metal-kv'])('leaves nothing once its way to %s is aborted', async (to) => {
    (await saved(50)).dispose();
    const controller = new AbortController();
    const options = { signal: controller.signal, onProgress: () => controller.abort('enough') };
    await expect(convert(scratch('in'), to, options)).rejects.toBe('enough');
    expect(listing(scratch())).toEqual(['in']);
  });
});

describe('with a state and its model at hand', () => {
  const run = (line) => metalKv(['convert', ...line.split(' ')], { cwd: scratch(), env: NO_ADDON });

  beforeEach(() => {
    fs.writeFileSync(scratch('state'), fs.readFileSync(recorded('llama-f16.bin')), { mode: 0o600 });
    fs.copyFileSync(modelOf('llama'), scratch('model'));
  });

  test('the command takes it to mlx-lm and back with no addon, and keeps it private', async () => {
    expect(run('state -o mlx --to mlx --model model --mlx-model org/name')).toEqual({
      status: 0,
      stdout: expect.stringMatching(
        /^Wrote mlx: an mlx-lm prompt cache of 10 tokens in 2 layers, 1\d\.\d KiB\.\n$/,
      ),
      stderr: '',
    });
    await convert(scratch('mlx'), 'metal-kv', {}, scratch('ours'));
    const { cache, metadata } = await loadCache(open('cpu'), scratch('ours'));
    cache.dispose();
    expect(metadata).toEqual({
      tokens: JSON.stringify(PROMPT),
      model: 'org/name',
      tokenizer_config: '{}',
    });

    expect(JSON.parse(run('ours -o back --to llama --model model --json').stdout)).toEqual({
      ...{ from: 'metal-kv', to: 'llama', layers: 2, rowOffsets: [10] },
      byteLength: read('state').length,
    });
    expectSameBytes(read('back'), read('state'));
    expect(fs.statSync(scratch('back')).mode & 0o777).toBe(0o600);
  });

  test('the command takes tokens from a file, and a layout from another state', () => {
    fs.writeFileSync(scratch('tokens'), JSON.stringify(PROMPT.toReversed()));
    fs.copyFileSync(recorded('llama-server-q8_0.bin'), scratch('slot'));
    expect(run('state -o out --to llama --model model --like slot --tokens tokens').status).toBe(0);
    expect(read('out').length).toBe(read('slot').length);
    expect(read('out').readUInt32LE(12)).toBe(PROMPT.at(-1));
  });

  test.each([
    ['state -o out --to onnx', /one of llama, mlx, metal-kv for --to/],
    ['state -o out --to mlx --like state', /--like needs --to llama/],
  ])('%s is wrong usage', (line, message) => {
    expect(run(line)).toEqual({ status: 2, stdout: '', stderr: expect.stringMatching(message) });
  });

  test('says what is missing, and overwrites no input', async () => {
    const [state, model] = [scratch('state'), scratch('model')];
    const mlx = fixturePath('mlx-lm/0.31/kv-f16.safetensors');
    const refuses = (promise, message) => expectRejection(promise, 'ERR_INVALID_ARGUMENT', message);
    await refuses(convert(state, 'mlx'), /give --model/);
    await refuses(convert(mlx, 'llama', { model }), /give --tokens/);
    await refuses(convert(mlx, 'metal-kv', { dtype: 'f32' }), /--dtype is for a llama.cpp state/);
    await refuses(convert(state, 'mlx', { model, tokens: [1, 2] }), /the number of tokens/);
    for (const output of [state, model]) {
      await refuses(convert(state, 'mlx', { model }, output), /would overwrite the input/);
    }
    expect(listing(scratch())).toEqual(['model', 'state']);
  });
});
