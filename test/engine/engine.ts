// The JavaScript side of the engine in addon/, and the values that its kernels should give.

import { sizeOf } from '../support/values';
import { buildEngine } from './build';

export const GEOMETRY = { kvHeads: 2, headDim: 4, dtype: 'f32' } as const;
export const WIDTH = GEOMETRY.kvHeads * GEOMETRY.headDim;
export const TOKEN_BYTES = WIDTH * 4;

/** Where the values' pattern starts, so that they differ from the keys. */
export const VALUES = 17;

/** What `produce` writes for `count` tokens from `position`, in a plane that starts at `first`. */
export function produced(position, count, first = 0) {
  return Array.from(
    { length: count * WIDTH },
    (_, i) => ((first + position * WIDTH + i) % 61) - 30,
  );
}

/** What `score` gives for the token that `produce` wrote at a position. */
export function scoreAt(position, first = 0) {
  const values = produced(position, 1, first + VALUES);
  return produced(position, 1, first).reduce((sum, key, i) => sum + key * values[i], 0);
}

class Engine {
  path;
  addon;
  /** Whether its new buffers are without hazard tracking, as all of MLX's are. */
  untracked = false;

  async load(backend) {
    this.path = await buildEngine(backend);
    // eslint-disable-next-line @typescript-eslint/no-require-imports
    this.addon = require(this.path);
  }

  /** A buffer of the engine's, and a tensor over it. Disposing it lets go of both. */
  share(device, shape, dtype = 'f32') {
    const bytes = sizeOf(shape) * (dtype === 'f32' ? 4 : 2);
    const id = this.addon.allocate(device.handle, bytes, this.untracked);
    const tensor = device.wrap(this.addon.wrap(device.handle, id, bytes), shape, dtype);
    const dispose = () => {
      tensor.dispose();
      this.addon.free(id);
    };
    return { id, tensor, [Symbol.dispose]: dispose };
  }

  /** Shared keys or values of `count` tokens from `position`, written by the engine's kernel. */
  project(device, position, count, first = 0) {
    const shared = this.share(device, [1, count, GEOMETRY.kvHeads, GEOMETRY.headDim]);
    this.addon.produce(device.handle, shared.id, 0, count * WIDTH, first + position * WIDTH);
    return shared;
  }

  /** Writes the next tokens of every row straight into the cache. Row r's pattern starts at first + r. */
  write(cache, tokens, first = 0) {
    const { handle } = cache.device;
    cache.beginWrite(tokens);
    cache.rowOffsets.forEach((fill, row) => {
      for (let position = fill; position < fill + tokens; position++) {
        const { buffer, keyOffset, valueOffset } = cache.locate(position, row);
        const start = first + row + position * WIDTH;
        this.addon.produce(handle, buffer.handle, keyOffset, WIDTH, start);
        this.addon.produce(handle, buffer.handle, valueOffset, WIDTH, start + VALUES);
      }
    });
    cache.commitWrite();
  }

  /** A shared tensor with the score of each token in the row's page table. */
  score(cache, row = 0) {
    const { device } = cache;
    const table = cache.pageTable(row);
    const out = this.share(device, [table.reduce((sum, { count }) => sum + count, 0)]);
    let done = 0;
    for (const { buffer, keyOffset, valueOffset, count } of table) {
      const source = [buffer.handle, keyOffset, valueOffset];
      this.addon.score(device.handle, ...source, out.id, done * 4, count, WIDTH);
      done += count;
    }
    return out;
  }

  /** The same scores, on the host. */
  scores(cache, row = 0) {
    using out = this.score(cache, row);
    return Array.from(out.tensor.toFloat32Array());
  }
}

/** An engine that is loaded before the tests of the enclosing `describe`. */
export function engineFor(backend) {
  const engine = new Engine();
  beforeAll(() => engine.load(backend), 600_000);
  afterEach(() => {
    engine.untracked = false;
    engine.addon.useQueue();
  });
  return engine;
}
