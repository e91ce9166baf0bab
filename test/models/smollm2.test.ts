// A real model through metal-kv, against the tokens that scripts/peers/record-models.py recorded.
// `npm run test:models` runs this folder, and downloads the model once.

import assert from 'node:assert/strict';
import { execFile } from 'node:child_process';
import { join } from 'node:path';
import { before, test } from 'node:test';
import { promisify } from 'node:util';
import { DEFAULT_MODEL, findModel } from '../../examples/server/decoder/hub.ts';
import { Model } from '../../examples/server/decoder/model.ts';
import { ChatTokenizer } from '../../examples/server/decoder/tokenizer.ts';
import { decodeAlone, testBackends, user } from '../examples/support';
import recorded from '../fixtures/models/smollm2.json';
import { environmentFor } from '../support/devices';

const [, sky] = recorded;
let chat, model;

before(async () => {
  const folder = await findModel(DEFAULT_MODEL);
  chat = new ChatTokenizer(folder);
  model = await Model.load(folder);
});

test('text and tokens agree with transformers', () => {
  for (const { question, prompt, tokens, text } of recorded) {
    assert.deepEqual(chat.prompt([user(question)]), prompt);
    assert.equal(chat.decode(tokens), text);
  }
});

testBackends(
  "the first 32 greedy tokens, or on Metal the first 4, are mlx-lm's",
  async (device) => {
    const count = device.backend === 'cpu' ? 32 : 4;
    const { tokens } = await decodeAlone(model, device, sky.prompt, count, { dtype: 'f32' });
    assert.deepEqual(tokens, sky.tokens.slice(0, count));
  },
);

test("the command prints mlx-lm's replies for a batch, in order, and reuses a turn", async () => {
  const script = join(__dirname, '../../examples/generate.ts');
  const options = ['--dtype', 'f32', '--max-tokens', '32', '--then', 'Thanks.'];
  const { stdout, stderr } = await promisify(execFile)(
    process.execPath,
    ['--import', 'tsx', script, ...options, ...recorded.map(({ question }) => question)],
    { env: environmentFor('cpu') },
  );
  const [firstTurn] = stdout.split('\n> Thanks.');
  assert.equal(
    firstTurn,
    recorded.map(({ question, text }) => `\n> ${question}\n${text}\n`).join(''),
  );
  // The token that ended each reply was never fed to the model.
  const held = recorded.reduce(
    (sum, { prompt, tokens }) => sum + prompt.length + tokens.length - 1,
    0,
  );
  assert.match(stderr, new RegExp(`\\(${held} reused\\)`));
});
