// What single calls cost on a device that is full of prefixes, and what many caches cost.

import { type Device, KVCache, MetalKVError, ModelCache, PrefixCache } from 'metal-kv';

import { costRow, type Row, sample, seconds, type Suite, timed } from './harness';
import { cpuTarget, GEOMETRY, openBenchDevice, randomTensor } from './support/device';

const GiB = 2 ** 30;
const BUDGET = { name: 'the budget', value: 0.05 };
const PROMPT_TOKENS = 128;
const SMALL = { kvHeads: 2, headDim: 64 };
/** Of `GEOMETRY`. */
const TOKEN_BYTES = 4096;
const CHUNK = 512;

/** Keeps a device full of prompts with small pages, whose ages say nothing of where they lie. */
class Prompts {
  readonly prefixes: PrefixCache;
  private readonly cache: KVCache;
  private readonly keys;
  private count = 0;

  constructor(private readonly device: Device) {
    this.prefixes = new PrefixCache(device, { maxBytes: 2 ** 40, namespace: 'model' });
    this.cache = new KVCache(device, SMALL);
    this.keys = randomTensor(device, [1, PROMPT_TOKENS, SMALL.kvHeads, SMALL.headDim]);
  }

  async fill(): Promise<void> {
    const { cache, keys, prefixes } = this;
    const { evictions } = prefixes.stats();
    while (prefixes.stats().evictions === evictions) {
      cache.append(keys, keys);
      await prefixes.insert(cache, new Uint32Array(PROMPT_TOKENS).fill(this.count++));
      cache.clear();
    }
    this.device.synchronize();
  }

  async shuffle(): Promise<void> {
    const hash = (id: number): number => Math.imul(Math.imul(id, id + 1) ^ (id >> 3), 0x9e3779b1);
    const ids = Array.from({ length: this.count }, (_, id) => id).sort((a, b) => hash(a) - hash(b));
    for (const id of ids) {
      await this.prefixes.restore(this.cache, new Uint32Array(PROMPT_TOKENS).fill(id));
    }
    this.cache.clear();
  }
}

function refuse(call: () => void): void {
  try {
    call();
  } catch (error) {
    if (error instanceof MetalKVError && error.code === 'ERR_OUT_OF_MEMORY') return;
    throw error;
  }
  throw new Error('A call that cannot fit was not refused');
}

async function* onFullDevice(gibibytes: number): AsyncIterable<Row> {
  const limit = gibibytes * GiB;
  using device = openBenchDevice({ memoryLimit: limit });
  const target = gibibytes === 1 ? cpuTarget(device, 1) : undefined;
  const stall = (work: string, ours: number): Row =>
    costRow({ work: `${gibibytes} GiB: ${work}`, unit: 's', ours, reference: BUDGET, target });
  const prompts = new Prompts(device);
  await prompts.fill();
  await prompts.shuffle();

  const model = new ModelCache(Array.from({ length: 32 }, () => new KVCache(device, GEOMETRY)));
  const tooMany = (1.1 * limit) / 32 / TOKEN_BYTES;
  const doomed = (): void => refuse(() => model.initialize(1, Math.ceil(tooMany)));
  yield stall('an `initialize` of 32 layers that cannot fit', await seconds(doomed));

  // Each cache keeps what it takes, so that the next finds the device as full.
  const keys = randomTensor(device, [1, CHUNK, GEOMETRY.kvHeads, GEOMETRY.headDim]);
  const growing = new KVCache(device, GEOMETRY);
  let slowest = 0;
  while (growing.byteLength < limit / 16) {
    slowest = Math.max(slowest, await seconds(() => growing.append(keys, keys)));
    device.synchronize();
  }
  yield stall('the slowest `append` of 512 tokens, with its copy', slowest);

  for (const [what, contiguous, share] of [
    ['a paged cache', false, 4],
    ['a contiguous row', true, 16],
    ['a contiguous row', true, 4],
  ] as const) {
    await prompts.fill();
    const cache = new KVCache(device, { ...GEOMETRY, contiguous });
    const work = `\`initialize\` of ${what} for 1/${share} of it`;
    const before = prompts.prefixes.stats().bytes;
    gc?.();
    yield stall(work, await seconds(() => cache.initialize(1, limit / share / TOKEN_BYTES)));
    yield costRow({
      work: `${gibibytes} GiB: the prefixes that this evicts`,
      unit: 'B',
      ours: before - prompts.prefixes.stats().bytes,
      reference: { name: 'the request', value: limit / share },
    });
  }
}

/** Makes caches one by one, and then disposes them one by one. */
function churn(device: Device, count: number, contiguous: boolean): void {
  const token = new Float32Array(SMALL.kvHeads * SMALL.headDim);
  const caches = Array.from({ length: count }, () => {
    const cache = new KVCache(device, { ...SMALL, contiguous, maxTokens: 32 });
    cache.append(token, token);
    return cache;
  });
  for (const cache of caches) cache.dispose();
}

async function* manyCaches(): AsyncIterable<Row> {
  using device = openBenchDevice();
  for (const contiguous of [false, true]) {
    const times = await sample(
      {
        few: timed(() => churn(device, 1000, contiguous)),
        many: timed(() => churn(device, 10_000, contiguous)),
      },
      { rounds: 5 },
    );
    yield costRow({
      work: `making and disposing one of 10,000 ${contiguous ? 'contiguous' : 'paged'} caches`,
      unit: 's',
      ours: times.many / 10_000,
      reference: { name: 'one of 1,000', value: times.few / 1000 },
      target: 2,
    });
  }
}

export const suite: Suite = {
  title: 'Memory pressure',
  setting:
    'The device is full of prompts of 128 tokens in pages of 16 KiB, used in random order. The ' +
    'calls need pages of 128 KiB, or one buffer. Each is timed once, beside a budget of 50 ms.',
  async *run() {
    yield* manyCaches();
    yield* onFullDevice(1);
    yield* onFullDevice(10);
  },
};
