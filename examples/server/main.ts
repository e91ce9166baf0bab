// An OpenAI-compatible chat server whose prompts reuse earlier ones, also across restarts.

import { once } from 'node:events';
import type { AddressInfo } from 'node:net';

import { AutoModelForCausalLM, AutoTokenizer } from '@huggingface/transformers';
import { DiskStore, openDevice, PrefixCache } from 'metal-kv';
import { withPrefixCache } from 'metal-kv/transformers';

import { Chat } from './chat.ts';
import { createChatServer } from './http.ts';
import { Metrics } from './metrics.ts';
import { parseSettings, USAGE } from './settings.ts';

async function main(): Promise<void> {
  const settings = parseSettings(process.argv.slice(2));
  if (!settings) return console.log(USAGE);
  const { model: name, revision, weights, kv } = settings;

  const tokenizer = await AutoTokenizer.from_pretrained(name, { revision });
  const model = await AutoModelForCausalLM.from_pretrained(name, { revision, dtype: weights });

  using device = openDevice();
  using prefixes = new PrefixCache(device, {
    namespace: `${name}@${revision}`,
    maxBytes: settings.memoryBytes,
    store: new DiskStore({ directory: settings.store, maxBytes: settings.diskBytes }),
  });
  const chat = new Chat(name, withPrefixCache(model, prefixes, { dtype: kv }), tokenizer);
  const server = createChatServer(chat, new Metrics(prefixes), settings.bodyBytes);
  await once(server.listen(settings.port, '127.0.0.1'), 'listening');
  console.log(`Listening on http://127.0.0.1:${(server.address() as AddressInfo).port}/v1`);

  await Promise.race([once(process, 'SIGINT'), once(process, 'SIGTERM')]);
  server.close().closeAllConnections();
  await chat.idle();
  await prefixes.flush();
}

main().catch((error: Error) => {
  console.error(error.message);
  process.exitCode = 1;
});
