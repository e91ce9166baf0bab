// `--engine llama` through the openai client, on a tiny GGUF whose tokens are bytes.

import assert from 'node:assert/strict';
import { after, before, test } from 'node:test';
import { fixturePath } from '../support/fixtures';
import { assistant, cachedOf, SYSTEM, TestServer, textOf, user } from './support';

const HELLO = [SYSTEM, user('Hello')];

const server = new TestServer([
  ...['--engine', 'llama', '--model', fixturePath('gguf/llama.gguf')],
  ...['--sequences', '2', '--threads', '1'],
]);
const { create, stream, settledMetrics } = server;
before(() => server.start());
after(() => server.stop());

test('a conversation goes on after a restart, as it would afresh', async () => {
  const first = await stream(HELLO);
  assert.deepEqual([textOf(first).length, cachedOf(first)], [12, 0]);
  await server.stop().then(() => server.start());

  const messages = [...HELLO, assistant(textOf(first)), user('Go on')];
  const [warm, cold] = [await create(messages), await create(messages, { cache_salt: 'other' })];
  assert.ok(cachedOf(warm) >= first.usage.prompt_tokens, `${cachedOf(warm)} were reused`);
  assert.deepEqual([textOf(cold), cachedOf(cold)], [textOf(warm), 0]);
});

test('more requests than sequences are answered, also after one has hung up', async () => {
  for await (const chunk of await create(HELLO, { stream: true, max_tokens: null })) {
    if (chunk.choices[0].delta.content) break;
  }
  await settledMetrics();
  const answers = await Promise.all([1, 2, 3].map(() => create(HELLO, { n: 2, temperature: 2 })));
  for (const answer of answers) assert.equal(cachedOf(answer), answer.usage.prompt_tokens - 1);
  const texts = answers.flatMap(({ choices }) => choices.map(({ message }) => message.content));
  assert.equal(new Set(texts).size, 6);
  const metrics = await settledMetrics();
  assert.equal(metrics.metal_kv_device_used_bytes, metrics.metal_kv_prefix_bytes);
});
