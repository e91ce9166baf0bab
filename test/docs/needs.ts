// What an example can ask for in its first line, beyond the package itself.

import { mkdirSync, symlinkSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { isReady, MODEL_FOLDER } from '../../scripts/peers/export-model';
import * as nodeLlamaCpp from '../../scripts/peers/node-llama-cpp';
import { ROOT } from '../../scripts/run';
import { buildEngine } from '../engine/build';
import { hasRedis, startRedis } from '../support/redis';

const TRANSFORMERS = join(ROOT, 'examples/server/node_modules/@huggingface/transformers');

/** Makes `path` the package `name` of the project in `folder`. */
export function install(folder, name, path) {
  const link = join(folder, 'node_modules', name);
  mkdirSync(dirname(link), { recursive: true });
  symlinkSync(path, link);
}

/**
 * `provide` readies the example's folder. It may give variables to set, a `runner` that takes the
 * example's file, and something to stop.
 */
export const NEEDS = {
  Redis: {
    isMet: hasRedis,
    async provide(folder, code) {
      // Without it, the example would write to whatever server the developer has running.
      expect(code).toContain('process.env.REDIS_URL');
      install(folder, 'redis', join(ROOT, 'node_modules/redis'));
      const { socket, stop } = await startRedis(folder);
      return { env: { REDIS_URL: `unix://${socket}` }, stop };
    },
  },
  jest: {
    isMet: true,
    provide: () => ({ runner: [require.resolve('jest/bin/jest'), '--config={}', '--testRegex'] }),
  },
  engine: {
    isMet: true,
    async provide(folder) {
      symlinkSync(await buildEngine('cpu'), join(folder, 'engine.node'));
      return { env: { METAL_KV_BACKEND: 'cpu' } };
    },
  },
  state: {
    isMet: true,
    provide(folder) {
      const fixtures = join(ROOT, 'test/fixtures/conversions');
      symlinkSync(join(fixtures, 'llama.gguf'), join(folder, 'model.gguf'));
      symlinkSync(join(fixtures, 'llama-f16.bin'), join(folder, 'slot.bin'));
    },
  },
  llama: {
    // `npm run test:node-llama-cpp` installs it. In CI a missing one is a failure, not a skip.
    isMet: Boolean(process.env.CI) || nodeLlamaCpp.isInstalled(),
    provide(folder) {
      install(folder, 'node-llama-cpp', nodeLlamaCpp.PACKAGE_FOLDER);
      const MODEL = join(ROOT, 'test/fixtures/gguf/llama.gguf');
      return { env: { MODEL, NODE_LLAMA_CPP_GPU: 'false' } };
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
