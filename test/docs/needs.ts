// What an example can ask for in its first line, beyond the package itself.

import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, symlinkSync } from 'node:fs';
import { createServer } from 'node:net';
import { dirname, join } from 'node:path';
import { isReady, MODEL_FOLDER } from '../../scripts/peers/export-model';
import { buildEngine } from '../engine/build';
import { ROOT } from './blocks';

const TRANSFORMERS = join(ROOT, 'examples/server/node_modules/@huggingface/transformers');

/** Makes `path` the package `name` of the project in `folder`. */
export function install(folder, name, path) {
  const link = join(folder, 'node_modules', name);
  mkdirSync(dirname(link), { recursive: true });
  symlinkSync(path, link);
}

async function freePort() {
  const listener = createServer().listen(0, '127.0.0.1');
  await once(listener, 'listening');
  const { port } = listener.address();
  await once(listener.close(), 'close');
  return port;
}

async function startRedis(folder) {
  const port = await freePort();
  const options = ['--bind', '127.0.0.1', '--port', String(port), '--save', '', '--dir', folder];
  const server = spawn('redis-server', options, { stdio: ['ignore', 'pipe', 'inherit'] });
  let log = '';
  await new Promise((ready, fail) => {
    server.stdout.on('data', (text) => /ready to accept/i.test((log += text)) && ready(server));
    server.on('error', fail).on('exit', () => fail(new Error(log)));
  });
  return { env: { REDIS_URL: `redis://127.0.0.1:${port}` }, stop: () => server.kill('SIGKILL') };
}

/** `provide` readies the example's folder. It may give variables to set, and something to stop. */
export const NEEDS = {
  Redis: {
    isMet: !spawnSync('redis-server', ['--version']).error,
    provide(folder, code) {
      // Without it, the example would write to whatever server the developer has running.
      expect(code).toContain('process.env.REDIS_URL');
      install(folder, 'redis', join(ROOT, 'node_modules/redis'));
      return startRedis(folder);
    },
  },
  engine: {
    isMet: true,
    async provide(folder) {
      symlinkSync(await buildEngine('cpu'), join(folder, 'engine.node'));
      return { env: { METAL_KV_BACKEND: 'cpu' } };
    },
  },
  model: {
    // `npm run test:server` readies it. It is slow, so it also has to be asked for.
    isMet: Boolean(process.env.METAL_KV_TEST_MODEL) && isReady(),
    provide(folder) {
      install(folder, '@huggingface/transformers', TRANSFORMERS);
      return { env: { MODEL: MODEL_FOLDER, ORT_DISABLE_TELEMETRY: '1' } };
    },
  },
};
