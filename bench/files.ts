// Files and the disk store, beside a plain write and a plain read of as many bytes.

import { mkdtemp, open, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

import {
  type Device,
  DiskStore,
  KVCache,
  loadCache,
  ModelCache,
  PrefixCache,
  saveCache,
} from 'metal-kv';
import { loadMlxPromptCache, saveMlxPromptCache } from 'metal-kv/mlx';

import { costRow, type Row, sample, seconds, speedRow, type Suite } from './harness';
import { GEOMETRY, openBenchDevice, randomTensor } from './support/device';

const LAYERS = 32;
const TOKENS = 8192;
const PROMPT_TOKENS = 1024;
const MEMORY_BUDGET = { name: 'budget', value: 128e6 };
const STALL_BUDGET = { name: 'budget', value: 0.02 };

export const suite: Suite = {
  title: 'Files and the disk store',
  setting:
    'A cache of 1 GiB: 32 layers of 8,192 tokens in f16. Writes include an fsync, and reads come ' +
    'from the page cache into new memory. Checksums are on. Memory is the peak beyond the cache ' +
    'itself, and a stall is the longest gap in a timer of 1 ms; both are the worst of all rounds.',
  async *run() {
    const directory = await mkdtemp(join(tmpdir(), 'metal-kv-bench-'));
    try {
      yield* fileRows(directory);
      yield* promptRows(directory);
    } finally {
      await rm(directory, { recursive: true });
    }
  },
};

function modelOf(device: Device, tokens: number): ModelCache {
  const model = new ModelCache(Array.from({ length: LAYERS }, () => new KVCache(device, GEOMETRY)));
  if (tokens === 0) return model;
  using values = randomTensor(device, [1, tokens, GEOMETRY.kvHeads, GEOMETRY.headDim]);
  for (const layer of model.layers) layer.append(values, values);
  device.synchronize();
  return model;
}

async function plainWrite(path: string, bytes: Uint8Array): Promise<void> {
  await using file = await open(path, 'w');
  const { bytesWritten } = await file.write(bytes);
  if (bytesWritten < bytes.length) throw new Error('The plain write was cut short');
  await file.sync();
}

async function plainRead(path: string, bytes: number): Promise<void> {
  await using file = await open(path);
  const { bytesRead } = await file.read(Buffer.allocUnsafeSlow(bytes), 0, bytes);
  if (bytesRead < bytes) throw new Error('The plain read was cut short');
}

/** The worst that any run did to the process. */
class Watch {
  extraBytes = 0;
  stall = 0;

  /** Times `work`, of whose memory `keptBytes` are its result. */
  async run(work: () => Promise<unknown>, keptBytes = 0): Promise<number> {
    await collectGarbage();
    const ceiling = process.memoryUsage.rss() + keptBytes;
    let last = performance.now();
    const look = () => {
      this.stall = Math.max(this.stall, (performance.now() - last) / 1000);
      this.extraBytes = Math.max(this.extraBytes, process.memoryUsage.rss() - ceiling);
      last = performance.now();
    };
    const timer = setInterval(look, 1);
    const time = await seconds(work).finally(() => clearInterval(timer));
    look();
    return time;
  }
}

/** The second collection waits for the first to have freed its buffers. */
async function collectGarbage(): Promise<void> {
  for (let i = 0; i < 2; i++) await globalThis.gc?.({ execution: 'async' });
}

/** A contender that works on a new device, all of whose memory is new. */
function loading(work: (device: Device) => Promise<unknown>, watch = new Watch(), keptBytes = 0) {
  return async () => {
    using fresh = openBenchDevice();
    return await watch.run(() => work(fresh), keptBytes);
  };
}

async function* fileRows(directory: string): AsyncGenerator<Row> {
  using device = openBenchDevice();
  const model = modelOf(device, TOKENS);
  const { byteLength } = model;
  const bytes = Buffer.alloc(byteLength, 'plain');
  const [plain, ours] = ['plain', 'ours'].map((name) => join(directory, name));
  const watches = { Save: new Watch(), Load: new Watch() };

  const writing = (path: string, work: () => Promise<void>, watch = new Watch()) => {
    return () => rm(path, { force: true }).then(() => watch.run(work));
  };
  const writes = await sample(
    {
      plain: writing(plain, () => plainWrite(plain, bytes)),
      ours: writing(ours, () => saveCache(model, ours), watches.Save),
    },
    { rounds: 3, warmUp: 0 },
  );
  const reads = await sample(
    {
      plain: loading(() => plainRead(plain, byteLength)),
      ours: loading((fresh) => loadCache(fresh, ours), watches.Load, byteLength),
    },
    { rounds: 3, warmUp: 0 },
  );

  const rateRow = (work: string, time: number, name: string, base: number) => {
    const reference = { name, value: byteLength / base };
    return speedRow({ work, unit: 'B/s', ours: byteLength / time, reference, target: 0.5 });
  };
  yield rateRow('Save', writes.ours, 'plain write', writes.plain);
  yield rateRow('Load', reads.ours, 'plain read', reads.plain);
  for (const [name, { extraBytes, stall }] of Object.entries(watches)) {
    const memory = { ours: extraBytes, reference: MEMORY_BUDGET, target: 1 };
    yield costRow({ work: `${name}: extra memory`, unit: 'B', ...memory });
    const loop = { ours: stall, reference: STALL_BUDGET, target: 1 };
    yield costRow({ work: `${name}: longest stall of the event loop`, unit: 's', ...loop });
  }
}

async function* promptRows(directory: string): AsyncGenerator<Row> {
  const tokens = Array.from({ length: PROMPT_TOKENS + 1 }, (_, i) => i);
  const prefixesOn = (device: Device) => {
    const store = new DiskStore({ directory: join(directory, 'store'), maxBytes: 2 ** 32 });
    return new PrefixCache(device, { maxBytes: 2 ** 32, namespace: 'bench', store });
  };
  using device = openBenchDevice();
  const [model, writer] = [modelOf(device, PROMPT_TOKENS), prefixesOn(device)];
  await writer.insert(model, tokens);
  await writer.flush();

  const mlx = join(directory, 'mlx');
  await saveMlxPromptCache(model, mlx);

  const times = await sample(
    {
      plain: loading(() => plainRead(join(directory, 'plain'), model.byteLength)),
      mlx: loading((fresh) => loadMlxPromptCache(fresh, mlx)),
      store: loading(async (fresh) => {
        const reused = await prefixesOn(fresh).restore(modelOf(fresh, 0), tokens);
        if (reused !== PROMPT_TOKENS) throw new Error('The prefix was not restored');
      }),
    },
    { rounds: 5 },
  );
  const reference = { name: 'plain read', value: times.plain };
  const row = (source: string, ours: number, target?: number) =>
    speedRow({ work: `1,024 tokens (128 MiB) from ${source}`, unit: 's', ours, reference, target });
  yield row('a DiskStore after a restart', times.store);
  yield row('a file of mlx-lm', times.mlx, 0.6);
}
