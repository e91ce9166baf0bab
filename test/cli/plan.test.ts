import { mkdirSync, readFileSync, symlinkSync, truncateSync, writeFileSync } from 'node:fs';
import { ModelCache } from 'metal-kv';

import { planFor } from '../../lib/cli/plan/plan';
import published from '../fixtures/configs/published.json';
import { environmentFor, trackDevices } from '../support/devices';
import { fixturePath } from '../support/fixtures';
import { useScratchDirectory } from '../support/scratch';
import { GiB } from '../support/values';
import { metalKv, NO_ADDON } from './run';

const LLAMA = { ...published['Llama-3.1-8B'], max_position_embeddings: 131072 };

const scratch = useScratchDirectory();
const open = trackDevices();
const bytesOf = (config) => Buffer.from(JSON.stringify(config));

function plan(contents, args = [], env = environmentFor('cpu')) {
  writeFileSync(scratch('config.json'), contents);
  return metalKv(['plan', scratch('config.json'), ...args], { env });
}

test('prints the memory of each type', () => {
  // 32 layers of 8 heads of 128, twice. A group of 64 codes adds a scale and a bias of 2 bytes.
  expect(plan(bytesOf(LLAMA), ['--memory', '16GiB', '--batch', '2'])).toEqual({
    status: 0,
    stderr: '',
    stdout: `\
Layers: 32 full
Memory: 16.0 GiB for 2 sequences

Type             Per token   At 131,072 tokens   Tokens that fit
f32              256.0 KiB            64.0 GiB            32,768
f16              128.0 KiB            32.0 GiB            65,536
bf16 (default)   128.0 KiB            32.0 GiB            65,536
q8                68.0 KiB            17.0 GiB           123,361
q4                36.0 KiB             9.0 GiB           233,016
`,
  });
});

test.each(Object.keys(published))('agrees with the cache of %s', (name) => {
  const device = open('cpu');
  const config = published[name];
  const budget = { memoryBytes: 9 * GiB, batch: 3, contextTokens: 20_000 };
  for (const [dtype, figures] of Object.entries(planFor(bytesOf(config), budget).dtypes)) {
    const make = () => ModelCache.fromConfig(device, config, { dtype });
    if (figures.unavailable) {
      expect(make).toThrow(figures.unavailable);
      continue;
    }
    using model = make();
    expect(figures.bytesPerToken).toBe(model.bytesPerToken());
    expect(figures.contextBytes).toBe(3 * model.projectedBytes(20_000));
    const pastWindows = model.projectedBytes(1e6 + 1) - model.projectedBytes(1e6);
    expect(figures.bytesPerTokenPastWindows).toBe(pastWindows);
    const fits = (tokens) => model.projectedBytes(tokens) <= 3 * GiB;
    if (figures.tokensThatFit === null) expect(fits(2 ** 31 - 1)).toBe(true);
    else expect([0, 1].map((more) => fits(figures.tokensThatFit + more))).toEqual([true, false]);
  }
});

test('fits any context into full windows, and none into too little for a token', () => {
  const sliding = bytesOf({ ...LLAMA, model_type: 'mistral', sliding_window: 4096 });
  expect(plan(sliding, ['--memory', '1GiB']).stdout).toMatch(/^f16 .* 0 bytes .* any number$/m);
  expect(planFor(sliding, { memoryBytes: 1000, batch: 1 }).dtypes.q4.tokensThatFit).toBe(0);
});

test("takes a model's folder, and by default the device's limit", () => {
  writeFileSync(scratch('config.json'), bytesOf(LLAMA));
  const { stdout } = metalKv(['plan', scratch(), '--json'], { env: environmentFor('cpu') });
  expect(JSON.parse(stdout)).toMatchObject({
    memoryBytes: open('cpu').memory().limitBytes,
    contextTokens: 131072,
    dtypes: { f16: { bytesPerToken: 128 * 1024 } },
  });
});

test.each([
  ['100', 100],
  ['32k', 32768],
  ['1M', 2 ** 20],
])('reads a context of %s', (text, tokens) => {
  const { stdout } = plan(bytesOf(LLAMA), ['--json', '--context', text]);
  expect(JSON.parse(stdout).contextTokens).toBe(tokens);
});

test('says which figures were defaults, and which tokens see each other', () => {
  const config = {
    model_type: 'gemma3',
    text_config: { num_hidden_layers: 6, num_attention_heads: 8 },
  };
  expect(plan(bytesOf(config)).stdout).toMatch(
    /\nNot stated, so defaults were used: dtype f32, sliding_window_pattern 6, num_key_value_heads 4, head_dim 256, sliding_window 4096\nThe tokens of an image see each other/,
  );
});

test.each([
  [{ model_type: 'gemma3n_text' }, { sliding: 16, full: 4, shared: 15 }],
  [{ model_type: 'llama4_text' }, { chunked: 36, full: 12 }],
  [{ model_type: 'nemotron_h' }, { recurrent: 1, full: 1, none: 2 }],
  [{ model_type: 'falcon_h1' }, { recurrent: 32, full: 32 }],
])('counts the layers of %j', (config, layers) => {
  expect(planFor(config, { memoryBytes: GiB, batch: 1 }).layers).toEqual(layers);
});

test('counts exact tokens', () => {
  const { stdout } = plan(bytesOf(LLAMA), ['--json', '--exact-tokens', '64', '--rotate']);
  const options = { dtype: 'q4', exactTokens: 64, rotate: true };
  using model = ModelCache.fromConfig(open('cpu'), LLAMA, options);
  const { contextBytes } = JSON.parse(stdout).dtypes.q4;
  expect(contextBytes).toBe(model.projectedBytes(131072));
  expect(contextBytes).toBeGreaterThan(131072 * 36 * 1024);
});

test('reads a config or a GGUF from standard input', () => {
  const planOf = (input) =>
    JSON.parse(metalKv(['plan', '-', '--json', '--memory', '1GiB'], { input }).stdout);
  expect(planOf(bytesOf(LLAMA)).layers).toEqual({ full: 32 });
  expect(planOf(readFileSync(fixturePath('gguf/llama.gguf')))).toMatchObject({
    defaultDtype: 'f16',
    defaults: { dtype: 'f16' },
  });
});

test("takes the main revision of a model's folder in the Hugging Face cache", () => {
  for (const folder of ['blobs', 'refs', 'snapshots/a1', 'snapshots/b2'])
    mkdirSync(scratch(folder), { recursive: true });
  writeFileSync(scratch('blobs/c3'), bytesOf(LLAMA));
  symlinkSync('../../blobs/c3', scratch('snapshots/b2/config.json'));
  const run = () => metalKv(['plan', scratch(), '--memory', '1GiB']);
  expect(run().stderr).toMatch(/2 revisions and none is main/);
  writeFileSync(scratch('refs/main'), 'b2');
  expect(run().stdout).toMatch(/^Layers: 32 full/);
});

test('says how to get the config of a model on the hub', () => {
  expect(metalKv(['plan', 'Qwen/Qwen3-8B'])).toMatchObject({
    status: 1,
    stderr: expect.stringContaining(
      'https://huggingface.co/Qwen/Qwen3-8B/resolve/main/config.json | metal-kv plan -',
    ),
  });
});

test("works without the addon, within a container's limit", () => {
  const NODE_OPTIONS = '--import "data:text/javascript,process.constrainedMemory=()=>2**30"';
  const { stdout } = plan(bytesOf(LLAMA), ['--json'], { ...NO_ADDON, NODE_OPTIONS });
  expect(JSON.parse(stdout).memoryBytes).toBe(GiB / 2);
});

test.each([
  ['{"model_type": "bert"}', [], 1, /config.model_type is 'bert', whose layers are not known/],
  ['{"model_type": ', [], 1, /not valid JSON/],
  ['{}', ['--batch', '0'], 2, /from 1 to \d+, such as .* for --batch/],
  ['{}', ['--context', '1.5k'], 2, /for --context, received '1.5k'/],
  ['{}', ['--context', '2048M'], 2, /for --context/],
])('refuses %s %j', (contents, args, status, message) => {
  const stderr = expect.stringMatching(message);
  expect(plan(contents, args)).toEqual({ status, stdout: '', stderr });
});

test('does not read weights that are named by mistake', () => {
  writeFileSync(scratch('model.safetensors'), '');
  truncateSync(scratch('model.safetensors'), 5 * GiB);
  expect(metalKv(['plan', scratch('model.safetensors')]).stderr).toMatch(/5.0 GiB is too large/);
});
