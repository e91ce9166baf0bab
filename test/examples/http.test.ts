// The server's HTTP side through the openai client, on a tiny model whose tokens are characters.

import assert from 'node:assert/strict';
import { once } from 'node:events';
import { cpSync, writeFileSync } from 'node:fs';
import { get } from 'node:http';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { readJson } from '../../examples/server/decoder/config.ts';
import { parseSettings } from '../../examples/server/settings.ts';
import { fixturePath } from '../support/fixtures';
import { assistant, cachedOf, scratchFolder, TestServer, textOf, user } from './support';

function makeModel() {
  const folder = scratchFolder();
  cpSync(fixturePath('models/tiny-qwen3'), folder, { recursive: true });
  const write = (file, json) => writeFileSync(join(folder, file), JSON.stringify(json));
  const characters = [...'abcdefghijklmnopqrstuvwxyz0123456789 '];
  write('config.json', { ...readJson(folder, 'config.json'), max_position_embeddings: 8192 });
  write('tokenizer_config.json', {});
  write('tokenizer.json', {
    model: { type: 'BPE', vocab: Object.fromEntries(characters.map((c, i) => [c, i])), merges: [] },
    decoder: { type: 'Fuse' },
    added_tokens: [],
    normalizer: null,
    pre_tokenizer: null,
    post_processor: null,
  });
  return folder;
}

const server = new TestServer(['--engine', 'paged', '--model', makeModel(), '--device-mib', '2']);
const { create, stream, settledMetrics, urlOf } = server;
before(() => server.start());
after(() => server.stop());

const HELLO = [user('hello there')];

test('a conversation reuses its turns, streamed or not, also after a restart', async () => {
  const first = await stream(HELLO);
  assert.deepEqual([first.pieces.length, first.choices[0].finish_reason], [12, 'length']);
  assert.equal(textOf(await create(HELLO)), textOf(first));

  await server.stop().then(() => server.start());
  const messages = [...HELLO, assistant(textOf(first)), user('go on')];
  const [warm, cold] = [await create(messages), await create(messages, { cache_salt: 'other' })];
  assert.deepEqual([cachedOf(warm), cachedOf(cold)], [first.usage.total_tokens - 1, 0]);
  assert.equal(textOf(warm), textOf(cold));
});

test('each of several choices has its own text and its own ending', async () => {
  const more = { n: 8, temperature: 2, max_tokens: 20, stop: ['a', 'b'] };
  for (const ask of [create, stream]) {
    const { choices, usage } = await ask(HELLO, more);
    const texts = choices.map(({ message }) => message.content ?? '');
    assert.ok(new Set(texts).size > 1 && !/[ab]/.test(texts.join('')));
    assert.deepEqual(
      choices.map(({ index, finish_reason }) => [index, finish_reason]),
      texts.map(({ length }, index) => [index, length === 20 ? 'length' : 'stop']),
    );
    const tokens = texts.reduce((sum, { length }) => sum + Math.min(length + 1, 20), 0);
    assert.deepEqual([usage.prompt_tokens, usage.completion_tokens], [11, tokens]);
  }
});

test('fields that change nothing are accepted', async () => {
  const idle = { store: false, logprobs: false, seed: null, top_p: 1, prompt_cache_key: 'key' };
  const answer = await create(HELLO, { ...idle, response_format: { type: 'text' } });
  assert.equal(textOf(answer), textOf(await create(HELLO)));
});

test('a client that hangs up stops its request, and leaves only prefixes', async () => {
  const earlier = await settledMetrics();
  for await (const chunk of await create(HELLO, { stream: true, max_tokens: 4000 })) {
    if (chunk.choices[0].delta.content) break;
  }
  const metrics = await settledMetrics();
  const rise = (name) => metrics[name] - earlier[name];
  assert.equal(rise('chat_requests_total{outcome="cancelled"}'), 1);
  assert.ok(rise('engine_steps_total') > 0 && rise('chat_tokens_total{kind="completion"}') < 4000);
  assert.ok(metrics.metal_kv_prefix_bytes > 0);
  assert.equal(metrics.metal_kv_device_used_bytes, metrics.metal_kv_prefix_bytes);
});

test('a chat may outgrow the context, but one message may not', async () => {
  const options = ['--engine', 'paged', '--model', makeModel(), '--context-tokens', '40'];
  await using small = await new TestServer(options).start();
  const chat = [user('a'.repeat(30)), assistant('b'.repeat(30)), user('go on')];
  const { usage } = await small.create(chat, { max_tokens: 40 });
  assert.deepEqual([usage.prompt_tokens, usage.completion_tokens], [65, 40]);
  assert.equal((await small.settledMetrics()).engine_shifts_total, 2);
  await assert.rejects(small.create([...chat, user('c'.repeat(40))]), /context has 40/);
  await assert.rejects(small.create([...chat, user('c'.repeat(34))]), /context has 40/);
});

test('a request that it cannot honour is refused, with the cause, a code and the field', async () => {
  for (const [messages, more, message, code, param, status = 400] of [
    [[], {}, /messages: /, 'invalid_value', 'messages'],
    [[user('')], {}, /no tokens/, 'invalid_value', 'messages'],
    [[{ role: 'tool', content: '' }], {}, /role: /, 'invalid_value', 'messages.0.role'],
    [[user([{ type: 'image_url' }])], {}, /Expected text/, 'invalid_value', 'messages.0.content'],
    [HELLO, { max_tokens: 0, stream: true }, /max_tokens: /, 'invalid_value', 'max_tokens'],
    [HELLO, { n: 17 }, /n: .*16/, 'invalid_value', 'n'],
    [HELLO, { seed: 1 }, /seed: /, 'invalid_value', 'seed'],
    [HELLO, { store: true }, /store: /, 'invalid_value', 'store'],
    [HELLO, { tools: [] }, /"tools"/, 'unsupported_parameter', 'tools'],
    [[user('x'.repeat(9000))], {}, /context has 8192/, 'context_length_exceeded', 'messages'],
    [[user('x'.repeat(8000))], {}, /cannot hold 8000/, 'context_length_exceeded', 'messages'],
    [[user('x'.repeat(2 ** 23))], {}, /limit of 1048576 bytes/, 'request_too_large', null, 413],
  ]) {
    await assert.rejects(create(messages, more), { status, message, code, param });
  }

  const post = async (type, body) => {
    const options = { method: 'POST', headers: { 'content-type': type }, body };
    return (await fetch(urlOf('/v1/chat/completions'), options)).status;
  };
  assert.equal(await post('application/json', '{"messages"'), 400);
  assert.equal(await post('application/json', 'null'), 400);
  assert.equal(await post('text/plain', JSON.stringify({ messages: HELLO })), 415);
  assert.equal((await fetch(urlOf('/v1/embeddings'))).status, 404);
  const renamed = get(urlOf('/metrics'), { headers: { host: 'elsewhere.invalid' } });
  assert.equal((await once(renamed, 'response'))[0].resume().statusCode, 403);
  assert.equal(textOf(await create(HELLO)).length, 12);
});

test('an option that the engine would ignore is refused', () => {
  assert.equal(parseSettings(['--weights', 'q8']).engine, 'transformers');
  assert.throws(() => parseSettings(['--engine', 'paged', '--weights', 'q8']), /does not apply/);
  assert.throws(() => parseSettings(['--engine', 'paged', '--step-tokens', '0']), /from 1/);
  assert.throws(() => parseSettings(['--engine', 'llama']), /path of a GGUF/);
});
