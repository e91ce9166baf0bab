// `--engine paged` with a real model, through the openai client: a crowd changes nobody's answer.

import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { before, test } from 'node:test';
import { DEFAULT_MODEL, findModel } from '../../examples/server/decoder/hub.ts';
import { Model } from '../../examples/server/decoder/model.ts';
import { ChatTokenizer } from '../../examples/server/decoder/tokenizer.ts';
import { decodeAlone, SYSTEM, TestServer, textOf, user } from '../examples/support';
import { openBackend } from '../support/devices';
import { fixturePath } from '../support/fixtures';

const MAX_TOKENS = 32;
/** Sums run in another order in a batch, so a lead this small in the logits may change hands. */
const NEAR_TIE = 1e-3;

const sentences = readFileSync(fixturePath('models/passage.txt'), 'utf8').split(/(?<=\.)\s+/);
/** Half of them ask for a copy, which drafts can guess. */
const chats = sentences.slice(0, 16).map((sentence, i) => {
  const task = i % 2 ? 'Repeat this sentence twice' : 'Continue this story';
  return [SYSTEM, user(`${task}: ${sentence}`)];
});

/** For each chat, the text that it gets alone, up to the first near-tie if it has one. */
const expected = [];

before(async () => {
  const folder = await findModel(DEFAULT_MODEL);
  const [tokenizer, model] = [new ChatTokenizer(folder), await Model.load(folder)];
  using device = openBackend('cpu');
  for (const messages of chats) {
    const prompt = tokenizer.prompt(messages);
    const { tokens, leads } = await decodeAlone(model, device, prompt, MAX_TOKENS, {
      dtype: 'f32',
    });
    const at = tokens.findIndex((token, i) => model.stopTokens.has(token) || leads[i] < NEAR_TIE);
    const text = tokenizer.decode(at < 0 ? tokens : tokens.slice(0, at));
    expected.push({ text, isWhole: at < 0 || leads[at] >= NEAR_TIE });
  }
  assert.ok(expected.filter(({ isWhole }) => isWhole).length >= 14);
});

for (const drafts of [false, true]) {
  for (const tight of [false, true]) {
    const name = `${drafts ? 'with' : 'without'} drafts${tight ? ', short of memory' : ''}`;
    test(`16 overlapping requests get the tokens that they get alone, ${name}`, async (t) => {
      await using server = await new TestServer([
        ...['--engine', 'paged', '--kv', 'f32', '--draft-tokens', drafts ? '4' : '0'],
        ...(tight ? ['--device-mib', '16'] : []),
      ]).start();
      const answers = await Promise.all(
        chats.map((messages, i) =>
          server[i % 4 ? 'create' : 'stream'](messages, { max_tokens: MAX_TOKENS }),
        ),
      );
      answers.map(textOf).forEach((actual, i) => {
        const { text, isWhole } = expected[i];
        assert.equal(isWhole ? actual : actual.slice(0, text.length), text);
      });

      const metrics = await server.settledMetrics();
      const totals = Object.entries(metrics).filter(([name]) => name.startsWith('engine_'));
      t.diagnostic(totals.map((entry) => entry.join(' ')).join(', '));
      // A step that failed would have failed its requests.
      assert.equal(metrics['chat_requests_total{outcome="completed"}'], 16);
      assert.ok(metrics.engine_steps_total < metrics['chat_tokens_total{kind="completion"}'] / 2);
      assert.equal(metrics.engine_accepted_total > 0, drafts);
      assert.equal(metrics.engine_preemptions_total > 0, tight);
      assert.equal(metrics.metal_kv_device_used_bytes, metrics.metal_kv_prefix_bytes);
    });
  }
}
