// The example server on transformers.js, with a real model. `npm run test:server` readies it.

import assert from 'node:assert/strict';
import { after, before, test } from 'node:test';
import { MODEL_FOLDER } from '../../scripts/peers/export-model';
import {
  assistant,
  cachedOf,
  requireFromExample,
  SYSTEM,
  TestServer,
  textOf,
  user,
} from '../examples/support';

const { APIUserAbortError } = requireFromExample('openai');

const server = new TestServer(['--model', MODEL_FOLDER, '--memory-mib', '32']);
const { create, stream, settledMetrics } = server;
before(() => server.start());
after(() => server.stop());

const FRANCE = [SYSTEM, user('What is the capital of France?')];

test('the openai client holds a streamed conversation, which goes on after a restart', async () => {
  const first = await stream(FRANCE);
  assert.match(textOf(first), /Paris/);
  assert.ok(first.pieces.length > 3);
  assert.equal(first.choices[0].finish_reason, 'stop');
  assert.equal(cachedOf(first), 0);

  let [messages, last] = [FRANCE, first];
  for (const question of ['And of Italy?', 'And of Japan?']) {
    messages = [...messages, assistant(textOf(last)), user(question)];
    const stored = last.usage.total_tokens - 1;
    last = await stream(messages);
    assert.equal(cachedOf(last), stored);

    const afresh = await create(messages, { cache_salt: question });
    assert.deepEqual([textOf(afresh), cachedOf(afresh)], [textOf(last), 0]);
    if (question.includes('Italy')) await server.stop().then(() => server.start());
  }
  assert.match(textOf(last), /Tokyo/);
  assert.equal((await settledMetrics()).metal_kv_store_hits_total, 1);
});

test('an answer ends at its token limit, or before a stop string', async () => {
  const whole = textOf(await create(FRANCE));
  const short = await create(FRANCE, { max_completion_tokens: 2 });
  assert.deepEqual([short.choices[0].finish_reason, short.usage.completion_tokens], ['length', 2]);
  assert.ok(whole.startsWith(textOf(short)));

  const stopped = await stream(FRANCE, { stop: ['never', 'f France i'] });
  assert.equal(textOf(stopped), whole.slice(0, whole.indexOf('f France i')));
  assert.equal(stopped.choices[0].finish_reason, 'stop');
});

test('it lists its model, samples, and takes content in parts', async () => {
  assert.equal((await server.client.models.list()).data[0].id, MODEL_FOLDER);
  const parts = ['What is the capital ', 'of France?'].map((text) => ({ type: 'text', text }));
  const messages = [{ ...SYSTEM, role: 'developer' }, user(parts)];
  await create(FRANCE, { max_tokens: 1 });
  const sampled = await create(messages, { temperature: undefined, max_tokens: 2 });
  assert.equal(cachedOf(sampled), sampled.usage.prompt_tokens - 1);
});

test('fifty conversations, some cancelled, leave only stored prefixes on the device', async () => {
  const cancelled = 'chat_requests_total{outcome="cancelled"}';
  const generated = 'chat_tokens_total{kind="completion"}';
  const earlier = await settledMetrics();
  const long = { stream: true, max_tokens: 500 };

  const finish = async (messages) => {
    const first = await stream(messages, { max_tokens: 2 });
    const next = [...messages, assistant(textOf(first)), user('Go on.')];
    assert.ok(cachedOf(await create(next, { max_tokens: 1 })) > 0);
  };
  const leaveMidway = async (messages) => {
    for await (const chunk of await create(messages, long))
      if (chunk.choices[0].delta.content) break;
  };
  const leaveEarly = (messages) =>
    assert.rejects(
      create(messages, { ...long, stream: false }, { signal: AbortSignal.timeout(100) }),
      APIUserAbortError,
    );
  for (let round = 0; round < 10; round++) {
    const story = (i) => [SYSTEM, user(`Write a long story about ${round * 5 + i} owls.`)];
    const visitors = [finish, leaveMidway, finish, leaveEarly, finish];
    await Promise.all(visitors.map((visit, i) => visit(story(i))));
  }

  const metrics = await settledMetrics();
  assert.ok(metrics[cancelled] - earlier[cancelled] >= 10);
  assert.ok(metrics[generated] - earlier[generated] < 400, 'Cancelled requests went on');
  assert.equal(metrics['chat_requests_total{outcome="failed"}'], 0);
  assert.ok(metrics.metal_kv_prefix_evictions_total > 0);
  assert.ok(metrics.metal_kv_prefix_bytes > 0 && metrics.metal_kv_prefix_bytes <= 32 * 2 ** 20);
  assert.equal(metrics.metal_kv_device_used_bytes, metrics.metal_kv_prefix_bytes);
});

test('each of several choices gets an answer', async () => {
  const { choices } = await stream(FRANCE, { n: 2 });
  assert.deepEqual(
    choices.map(({ message }) => /Paris/.test(message.content)),
    [true, true],
  );
});
