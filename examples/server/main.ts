// An OpenAI-compatible chat server whose prompts reuse earlier ones, also across restarts.

import { once } from 'node:events';
import type { AddressInfo } from 'node:net';

import { DiskStore, openDevice, PrefixCache } from 'metal-kv';

import { Chat } from './chat.ts';
import { createChatServer } from './http.ts';
import { Metrics } from './metrics.ts';
import { parseSettings, USAGE } from './settings.ts';

process.env.ORT_DISABLE_TELEMETRY ??= '1';

/** Only the one that is asked for is loaded. */
const ENGINES = {
  llama: () => import('./engines/llama.ts'),
  paged: () => import('./engines/paged.ts'),
  transformers: () => import('./engines/transformers.ts'),
};

async function main(): Promise<void> {
  const settings = parseSettings(process.argv.slice(2));
  if (!settings) return console.log(USAGE);

  using device = openDevice({ memoryLimit: settings.deviceBytes, threads: settings.threads });
  using prefixes = new PrefixCache(device, {
    namespace: `${settings.model}@${settings.revision}`,
    maxBytes: settings.memoryBytes,
    store: new DiskStore({ directory: settings.store, maxBytes: settings.diskBytes }),
  });
  const { openEngine } = await ENGINES[settings.engine]();
  await using engine = await openEngine(settings, prefixes);
  const chat = new Chat(settings.model, engine);
  const server = createChatServer(chat, new Metrics(chat, prefixes), settings.bodyBytes);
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
