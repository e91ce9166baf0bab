// A server of two models on a full device, with a store that fails now and then.

import { setImmediate, setTimeout } from 'node:timers/promises';
import { KVCache, ModelCache, PrefixCache, RecurrentCache } from 'metal-kv';
import { describeBackends } from '../support/devices';
import { run } from '../support/lists';
import { makeRoll, pick } from '../support/random';
import { MapStore } from '../support/stores';
import { KiB, MiB } from '../support/values';

/** It goes on for this long on each backend, and in any case until it has served `REQUESTS`. */
const SECONDS = Number(process.env.METAL_KV_SOAK_SECONDS ?? 0);
const REQUESTS = 160;
const AT_ONCE = 64;
const LIMIT = 2 * MiB;
const WINDOW = 48;

const attention = (device, headDim, window?) =>
  new KVCache(device, { kvHeads: 1, headDim, dtype: 'f32', window });
const MODELS = [
  (device) => new ModelCache([attention(device, 16), attention(device, 16)]),
  (device) =>
    new ModelCache([
      attention(device, 24),
      attention(device, 8, WINDOW),
      new RecurrentCache(device, { shapes: [[64]], dtype: 'f32' }),
    ]),
];

/** What a layer stores at each position. As in a model, it depends on all the tokens up to there. */
function labelsOf(tokens) {
  let hash = 0;
  return tokens.map((token) => (hash = (hash * 31 + token + 1) % 16777213));
}

const widthOf = (layer) => layer.headDim ?? layer.shapes[0][0];

function valuesOf(labels, width) {
  const values = new Float32Array(labels.length * width);
  labels.forEach((label, i) => values.fill(label, i * width, (i + 1) * width));
  return values;
}

/** It forgets its oldest entries, damages a few, and has outages. */
function flakyStore(roll) {
  const inner = new MapStore();
  let downFor = 0;
  const flaky =
    (method) =>
    async (...args) => {
      await (roll(200) === 0 ? setTimeout(5) : roll(4) === 0 && setImmediate());
      if (roll(400) === 0) downFor = 1 + roll(10);
      if (downFor > 0 && downFor--) throw new Error('The store is down');
      if (inner.entries.size > 4000) inner.entries.delete(inner.entries.keys().next().value);
      const result = await inner[method](...args);
      if (method === 'get' && result && roll(300) === 0) result[roll(result.length)] ^= 1;
      return result;
    };
  return Object.fromEntries(['get', 'set', 'has', 'delete'].map((name) => [name, flaky(name)]));
}

class Server {
  readonly totals = { served: 0, preempted: 0, checked: 0, unchecked: 0, fullest: 0 };
  readonly prefixes;
  readonly batches;
  /** The limit, without what the device takes for itself. */
  readonly room;

  constructor(
    readonly device,
    readonly roll,
  ) {
    this.prefixes = new PrefixCache(device, {
      maxBytes: LIMIT,
      namespace: 'soak',
      store: flakyStore(roll),
    });
    this.room = LIMIT - device.memory().reservedBytes;
    this.batches = MODELS.map((make) => ({ cache: make(device), requests: [] }));
  }

  /** Resolves when the request has ended, has been given up, or has been preempted. */
  async serve(model, tokens) {
    const { prefixes, roll } = this;
    const batch = this.batches[model];
    const labels = labelsOf(tokens);
    let ended;
    {
      using cache = batch.cache.makeEmptyBatch();
      if (roll(60) === 0) {
        const deleting = prefixes.delete(cache, tokens, { from: roll(tokens.length) });
        deleting.catch((error) => expect(error.code).toBe('ERR_IO'));
      }
      const signal = roll(20) === 0 ? AbortSignal.timeout(roll(3)) : undefined;
      try {
        await prefixes.restore(cache, tokens, { signal });
      } catch (error) {
        if (error === signal?.reason) return;
        throw error;
      }
      this.check(cache, labels);
      const stops = await prefixes.checkpoints(cache, tokens, { boundaries: [tokens.length - 2] });
      batch.cache.mergeRows([cache]);
      ended = new Promise((end) => batch.requests.push({ tokens, labels, stops, end }));
    }
    await ended;
  }

  /** Moves each row toward its next checkpoint. While the step does not fit, the last row goes. */
  async step({ cache, requests }) {
    const { device, totals } = this;
    const plan = () =>
      cache.rowOffsets.map((offset, row) => {
        const { stops, tokens } = requests[row];
        return Math.min((stops[0] ?? tokens.length) - offset, 96);
      });
    while (requests.length > 0 && cache.bytesNeeded(plan()) > device.memory().availableBytes) {
      this.retire({ cache, requests }, [requests.at(-1)]);
      totals.preempted++;
    }
    if (requests.length === 0) return;

    const [lengths, offsets] = [plan(), cache.rowOffsets];
    const fresh = requests.map(({ labels }, row) =>
      labels.slice(offsets[row], offsets[row] + lengths[row]),
    );
    using step = cache.beginStep({ lengths });
    totals.fullest = Math.max(totals.fullest, device.memory().usedBytes / this.room);
    for (const layer of cache.layers) {
      const width = widthOf(layer);
      if (layer.shapes)
        layer.update([
          valuesOf(
            fresh.map((labels) => labels.at(-1)),
            width,
          ),
        ]);
      else layer.append(valuesOf(fresh.flat(), width), valuesOf(fresh.flat(), width));
    }
    step.commit();

    const [inserts, done] = [[], []];
    cache.rowOffsets.forEach((offset, row) => {
      const { tokens, labels, stops } = requests[row];
      if (offset === stops[0] && stops.shift())
        inserts.push(this.prefixes.insert(cache, tokens, { row }));
      if (offset < tokens.length) return;
      using own = cache.extractRow(row);
      this.check(own, labels);
      done.push(requests[row]);
    });
    totals.served += done.length;
    this.retire({ cache, requests }, done);
    await Promise.all(inserts);
  }

  retire({ cache, requests }, leaving) {
    const rows = [...requests.keys()].filter((row) => !leaving.includes(requests[row]));
    cache.selectRows(rows);
    requests.splice(0, Infinity, ...rows.map((row) => requests[row]));
    for (const { end } of leaving) end();
  }

  /** Compares every value of a one-row model, unless there is truly no room to fetch them. */
  check(model, labels) {
    if (model.offset === 0) return;
    for (const layer of model.layers) {
      const held = layer.shapes ? 1 : (layer.window ?? Infinity);
      const wanted = valuesOf(labels.slice(0, model.offset).slice(-held), widthOf(layer));
      const { availableBytes } = this.device.memory();
      let fetched;
      try {
        fetched = layer.fetch();
      } catch (error) {
        if (error.code !== 'ERR_OUT_OF_MEMORY') throw error;
        expect(error.details.neededBytes).toBeGreaterThan(availableBytes);
        expect(availableBytes).toBeLessThan(2 * wanted.byteLength + 64 * KiB);
        this.totals.unchecked++;
        continue;
      }
      for (const tensor of fetched.states ?? [fetched.keys, fetched.values]) {
        const values = tensor.toFloat32Array().subarray(-wanted.length);
        tensor.dispose();
        if (wanted.some((value, i) => value !== values[i])) expect(values).toEqual(wanted);
      }
      this.totals.checked++;
    }
  }
}

describeBackends('a mixed server', (open, backend) => {
  test(
    'gives no wrong value, leaks nothing, and has all the memory that is available',
    async () => {
      const device = open({ memoryLimit: LIMIT });
      const roll = makeRoll(1 + SECONDS);
      const server = new Server(device, roll);
      const { prefixes, totals, batches } = server;
      const deadline = performance.now() + 1000 * SECONDS;

      const systems = [run(0, 150), run(1000, 70), []];
      const chats = run(0, 48).map(() => ({ model: roll(2), tokens: [] }));
      async function client() {
        while (totals.served < REQUESTS || performance.now() < deadline) {
          const chat = pick(roll, chats);
          const isOver = chat.tokens.length === 0 || chat.tokens.length > 500;
          // The last token is not in the next turn, as when a template drops a reply's thinking.
          const history = isOver ? pick(roll, systems) : chat.tokens.slice(0, -1);
          chat.tokens = [...history, ...run(roll(1e6), 3 + roll(120))];
          await server.serve(chat.model, chat.tokens);
        }
      }
      let isOpen = true;
      const clients = Promise.all(run(0, AT_ONCE).map(client)).finally(() => (isOpen = false));
      clients.catch(() => {}); // It is awaited below.
      for (let turn = 1; isOpen; turn++) {
        for (const batch of batches) await server.step(batch);
        // A real forward pass leaves the store some time. Without it, hardly any write would end.
        await (turn % 2 === 0 ? Promise.all([prefixes.flush(), setImmediate()]) : setImmediate());
      }
      await clients;

      await prefixes.flush();
      const stats = prefixes.stats();
      if (SECONDS > 0) console.log(backend, totals, stats);
      const { usedBytes, evictableBytes } = device.memory();
      expect([usedBytes, evictableBytes]).toEqual([stats.bytes, stats.bytes]);
      prefixes.dispose();
      for (const { cache } of batches) cache.dispose();

      // It was under the strain that it is meant to be under.
      expect(totals.fullest).toBeGreaterThan(0.95);
      expect(totals.checked).toBeGreaterThan(totals.unchecked);
      const { hits, evictions, store } = stats;
      const counts = [totals.preempted, hits, evictions, store.hits, store.errors];
      expect(counts).not.toContain(0);
    },
    120_000 + 1000 * SECONDS,
  );
});
