// Sizes that the tiny models of test/node-llama-cpp do not reach.

import { readFileSync } from 'node:fs';
import { StateCache } from '../../lib/adapters/llama/state-cache';
import { StateFile } from '../../lib/adapters/llama/state-file';
import { writeStateFile } from '../../lib/formats/llama/state-writer';
import { describeBackends } from '../support/devices';

const WINDOW = 100;
const cacheOf = (rowBytes: number) => ({
  streams: 1,
  transposedValues: true,
  rotation: { keys: 0, values: 0 },
  keys: [{ type: 8, rowBytes: 34 }],
  values: [{ type: 0, rowBytes }],
});
const layout = { version: 4, cellExtBytes: 0, caches: [cacheOf(16384), cacheOf(64)] };
const tailBytes = 2.5 * 2 ** 20;

const tokensUpTo = (end: number) => Array.from({ length: end }, (_, position) => position);

function stateAt(end: number): Promise<StateFile> {
  return StateFile.create(({ handle }) =>
    writeStateFile(handle, layout, {
      tokens: tokensUpTo(end),
      ranges: [0, end - WINDOW].map((start) => ({ start, end })),
      tail: Buffer.alloc(tailBytes, `the recurrent state at ${end}`),
      async readRows({ cache, side, start, end }, target) {
        const size = target.length / (end - start);
        for (let row = 0; row < end - start; row++) {
          target.set(Buffer.alloc(size, `${cache} ${side} ${start + row}.`), row * size);
        }
      },
    }),
  );
}

describeBackends('a llama.cpp state on a device', (open) => {
  test('comes back byte for byte, with layers and a tail of several megabytes', async () => {
    using cache = new StateCache(open(), { layout, window: WINDOW, tailBytes, identity: '' });
    for (const end of [130, 450]) {
      using saved = await stateAt(end);
      await saved.read((state) => cache.extend(state, end));
      using written = await StateFile.create((file) => cache.writeTo(file, tokensUpTo(end)));
      expect(readFileSync(written.path).equals(readFileSync(saved.path))).toBe(true);
    }
  });
});
