// Downloads, from a local server that stands in for Hugging Face and serves a tiny model.

import assert from 'node:assert/strict';
import { once } from 'node:events';
import { readdirSync, readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { basename, join } from 'node:path';
import { after, before, beforeEach, mock, test } from 'node:test';
import { findModel } from '../../examples/server/decoder/hub.ts';
import { fixturePath } from '../support/fixtures';
import { scratchFolder } from './support';

const TINY = fixturePath('models/tiny-llama');
const progress = mock.method(process.stderr, 'write', () => true);
let files, requests, cutShort, gated;

const server = createServer(({ url, headers }, response) => {
  requests.push({ url, authorization: headers.authorization });
  if (url.startsWith('/api/models/owner/tiny/tree/')) {
    const entry = ([path, { length }]) => ({ type: 'file', path, size: length, oid: path });
    return response.end(JSON.stringify(Object.entries(files).map(entry)));
  }
  const name = basename(url);
  const body = url.startsWith('/owner/tiny/resolve/') && files[name];
  if (!body || gated) return response.writeHead(401).end();
  response.writeHead(200, { 'content-length': body.length });
  if (name !== cutShort) return response.end(body);
  return response.write(body.subarray(0, 100), () => response.destroy());
});
const cached = () => readdirSync(join(process.env.XDG_CACHE_HOME, 'metal-kv/models/owner'));

before(() => once(server.listen(0, '127.0.0.1'), 'listening'));
after(() => server.close().closeAllConnections());

beforeEach(() => {
  const HF_ENDPOINT = `http://127.0.0.1:${server.address().port}/`;
  Object.assign(process.env, {
    HF_ENDPOINT,
    HF_TOKEN: 'hf_madeUp',
    XDG_CACHE_HOME: scratchFolder(),
  });
  const names = readdirSync(TINY).filter((name) => name !== 'logits.json');
  files = Object.fromEntries(names.map((name) => [name, readFileSync(join(TINY, name))]));
  files['tokenizer.json'] = files['tokenizer_config.json'] = Buffer.from('{}');
  requests = [];
  cutShort = gated = undefined;
});

test('a model is downloaded with its shards, and then found without a request', async () => {
  const folder = await findModel('owner/tiny');
  const saved = readdirSync(folder).map((name) => [name, readFileSync(join(folder, name))]);
  assert.deepEqual(Object.fromEntries(saved), files);
  assert.ok(requests.every(({ authorization }) => authorization === 'Bearer hf_madeUp'));
  const shown = progress.mock.calls.map((call) => call.arguments[0]).join('');
  assert.match(shown, /Downloading model-2.safetensors: 6.8 kB of 6.8 kB/);

  requests = [];
  assert.equal(await findModel('owner/tiny'), folder);
  assert.equal(await findModel(TINY), TINY);
  assert.deepEqual(requests, []);
});

test('each revision has a folder of its own', async () => {
  await findModel('owner/tiny', 'refs/pr/1');
  assert.ok(requests.every(({ url }) => url.includes('/refs%2Fpr%2F1')));
  await findModel('owner/tiny');
  assert.deepEqual(cached(), ['tiny', 'tiny@refs%2Fpr%2F1']);
});

test('a download that breaks leaves nothing, and the next one works', async () => {
  cutShort = 'model-2.safetensors';
  await assert.rejects(findModel('owner/tiny'), /Cannot download model-2.safetensors/);
  assert.deepEqual(cached(), []);
  cutShort = undefined;
  await findModel('owner/tiny');
  assert.deepEqual(cached(), ['tiny']);
});

test('two downloads at once leave one copy', async () => {
  await Promise.all([findModel('owner/tiny'), findModel('owner/tiny')]);
  assert.deepEqual(cached(), ['tiny']);
});

test('a model that cannot run is refused before its weights are fetched', async () => {
  files['config.json'] = Buffer.from('{"model_type": "gpt2"}');
  await assert.rejects(findModel('owner/tiny'), /model_type is gpt2/);
  assert.equal(basename(requests.at(-1).url), 'config.json');
});

test('a model that is not to be had is reported', async () => {
  await assert.rejects(findModel('owner/absent'), /status 401.*Check the name/);
  await assert.rejects(findModel('./no/such/folder'), /neither a folder nor a model's name/);
  delete files['tokenizer.json'];
  await assert.rejects(findModel('owner/tiny'), /tokenizer.json of owner\/tiny: the model has no/);
  gated = true;
  await assert.rejects(findModel('owner/tiny'), /config.json.*needs HF_TOKEN/);
});
