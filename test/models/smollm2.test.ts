// A real model through metal-kv, against the tokens that scripts/peers/record-models.py recorded.

import { execFile } from 'node:child_process';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { PrefixCache } from 'metal-kv';

import { generate } from '../../examples/decoder/batch';
import { Chat } from '../../examples/decoder/chat';
import { DEFAULT_MODEL, findModel } from '../../examples/decoder/hub';
import { Model } from '../../examples/decoder/model';
import recorded from '../fixtures/models/smollm2.json';
import { BACKENDS, environmentFor, trackDevices } from '../support/devices';

const [capital, sky] = recorded;
const OPTIONS = { maxTokens: 32, storage: { dtype: 'f32' } };
const open = trackDevices();
let chat, model;

beforeAll(async () => {
  const folder = await findModel(DEFAULT_MODEL);
  chat = new Chat(folder);
  model = new Model(folder);
});

test.each(recorded)('the text and tokens of "$question" agree with transformers', (reply) => {
  expect(chat.prompt([{ role: 'user', content: reply.question }])).toEqual(reply.prompt);
  expect(chat.decode(reply.tokens)).toBe(reply.text);
});

test("the first 32 greedy tokens are mlx-lm's", async () => {
  const [reply] = await generate(open('cpu'), model, [sky.prompt], OPTIONS);
  expect(reply.tokens).toHaveLength(32);
  expect(reply.tokens).toEqual(sky.tokens);
});

(BACKENDS.includes('metal') ? test : test.skip)('so are the first 4 on Metal', async () => {
  const [reply] = await generate(open('metal'), model, [sky.prompt], { ...OPTIONS, maxTokens: 4 });
  expect(reply.tokens).toEqual(sky.tokens.slice(0, 4));
});

test('each prompt of a batch gets the tokens that it gets alone, as the others retire', async () => {
  const prompts = recorded.map(({ prompt }) => prompt);
  const replies = await generate(open('cpu'), model, prompts, OPTIONS);
  expect(replies.map(({ tokens }) => tokens)).toEqual(recorded.map(({ tokens }) => tokens));
  expect(new Set(replies.map(({ tokens }) => tokens.length)).size).toBe(recorded.length);
});

test('a second turn that reuses the first gives the tokens of a cold run', async () => {
  const device = open('cpu');
  using prefixes = new PrefixCache(device, { maxBytes: 2 ** 26, namespace: DEFAULT_MODEL });
  const options = { ...OPTIONS, maxTokens: 12 };
  const [first] = await generate(device, model, [capital.prompt], { ...options, prefixes });
  const prompt = chat.prompt([
    { role: 'user', content: capital.question },
    { role: 'assistant', content: chat.decode(first.tokens) },
    { role: 'user', content: 'Which river runs through it?' },
  ]);

  const [warm] = await generate(device, model, [prompt], { ...options, prefixes });
  const [cold] = await generate(device, model, [prompt], options);
  // The token that ended the first reply was never fed to the model.
  expect(warm.reused).toBe(first.prompt.length + first.tokens.length - 1);
  expect(warm.tokens).toEqual(cold.tokens);
});

test('the command prints the replies of a batch in order', async () => {
  const script = join(__dirname, '../../examples/generate.ts');
  const options = ['--dtype', 'f32', '--max-tokens', '10'];
  const { stdout } = await promisify(execFile)(
    process.execPath,
    ['--import', 'tsx', script, ...options, sky.question, capital.question],
    { env: environmentFor('cpu') },
  );
  const cutShort = chat.decode(sky.tokens.slice(0, 10));
  expect(stdout).toBe(
    `\n> ${sky.question}\n${cutShort}\n\n> ${capital.question}\n${capital.text}\n`,
  );
});
