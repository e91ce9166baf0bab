import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { get } from 'node:http';
import { createInterface } from 'node:readline';
import { after, before, test } from 'node:test';
import { setTimeout } from 'node:timers/promises';
import { EXAMPLE, MODEL_FOLDER } from '../../scripts/peers/export-model';
import { assistant, requireFromExample, scratchFolder, SYSTEM, user } from './support';

const { OpenAI, APIUserAbortError } = requireFromExample('openai');

const store = scratchFolder();
let server;
let client;

async function start() {
  const args = ['--model', MODEL_FOLDER, '--store', store, '--port', '0', '--memory-mib', '32'];
  server = spawn(process.execPath, ['--import', 'tsx', 'main.ts', ...args], {
    cwd: EXAMPLE,
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  for await (const line of createInterface(server.stdout)) {
    const [, baseURL] = /^Listening on (http:\/\/127\.0\.0\.1:\d+\/v1)$/.exec(line) ?? [];
    if (baseURL) return (client = new OpenAI({ baseURL, apiKey: 'unused', maxRetries: 0 }));
  }
  throw new Error('The server did not start');
}

async function stop() {
  if (server.kill('SIGTERM')) await once(server, 'exit');
  assert.equal(server.exitCode, 0);
}

before(start);
after(stop);

const urlOf = (path) => new URL(path, client.baseURL);
const cachedOf = ({ usage }) => usage.prompt_tokens_details.cached_tokens;
const textOf = ({ choices }) => choices[0].message.content;

function create(messages, more = {}, options = {}) {
  const request = { model: 'any', messages, temperature: 0, max_tokens: 12, ...more };
  return client.chat.completions.create(request, options);
}

/** The client's own helper puts the chunks together, and throws if one lacks anything. */
async function stream(messages, more = {}) {
  const usage = { stream_options: { include_usage: true } };
  const request = { model: 'any', messages, temperature: 0, max_tokens: 12, ...usage, ...more };
  const pieces = [];
  const chunks = client.chat.completions.stream(request).on('content', (x) => pieces.push(x));
  return { ...(await chunks.finalChatCompletion()), pieces };
}

/** The metrics, once no request is running and nothing waits to be written. */
async function settledMetrics() {
  for (;;) {
    const page = await (await fetch(urlOf('/metrics'))).text();
    const samples = [...page.matchAll(/^([^#\s]+) (\d+)$/gm)];
    const metrics = Object.fromEntries(samples.map(([, name, value]) => [name, Number(value)]));
    if (metrics.chat_requests_pending === 0 && metrics.metal_kv_store_queued === 0) return metrics;
    await setTimeout(50);
  }
}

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
    if (question.includes('Italy')) await stop().then(start);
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
  assert.equal((await client.models.list()).data[0].id, MODEL_FOLDER);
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

test('a request that it cannot honour is refused, with the cause', async () => {
  for (const [messages, more, status, message] of [
    [[], {}, 400, /messages: /],
    [[{ role: 'tool', content: '' }], {}, 400, /messages.0.role: /],
    [[user([{ type: 'image_url' }])], {}, 400, /messages.0.content: Expected text/],
    [FRANCE, { max_tokens: 0, stream: true }, 400, /max_tokens: /],
    [FRANCE, { n: 2 }, 400, /n: /],
    [FRANCE, { tools: [] }, 400, /"tools"/],
    [[user('owl '.repeat(9000))], {}, 400, /context has 8192/],
    [[user('x'.repeat(2 ** 23))], {}, 413, /limit of 1048576 bytes/],
  ]) {
    await assert.rejects(create(messages, more), { status, message });
  }

  const post = async (type, body) => {
    const options = { method: 'POST', headers: { 'content-type': type }, body };
    return (await fetch(urlOf('/v1/chat/completions'), options)).status;
  };
  assert.equal(await post('application/json', '{"messages"'), 400);
  assert.equal(await post('application/json', 'null'), 400);
  assert.equal(await post('text/plain', JSON.stringify({ messages: FRANCE })), 415);
  assert.equal((await fetch(urlOf('/v1/embeddings'))).status, 404);
  const renamed = get(urlOf('/metrics'), { headers: { host: 'elsewhere.invalid' } });
  assert.equal((await once(renamed, 'response'))[0].resume().statusCode, 403);
  assert.match(textOf(await create(FRANCE)), /Paris/);
});
