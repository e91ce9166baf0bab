// A seeded scheduler decides when each call begins and when each call to the store is answered.

import { setImmediate } from 'node:timers/promises';
import fc from 'fast-check';
import { PrefixCache } from 'metal-kv';
import { describeBackends } from '../support/devices';
import { run } from '../support/lists';
import { build } from '../support/plans';
import { propertyRuns } from '../support/property';
import { expectHolds, MapStore, prefill, restarting } from '../support/stores';
import { MiB } from '../support/values';

const kv = { kind: 'kv', kvHeads: 1, headDim: 4 };
const PLANS = {
  full: [kv, { ...kv, contiguous: true, maxTokens: 400 }],
  sliding: [kv, { ...kv, window: 100, sinks: 2 }],
  hybrid: [kv, { ...kv, window: 10 }, { kind: 'recurrent', shapes: [[3]] }],
};

/** They part at the edge of a chunk, inside one, and at once. */
const PROMPTS = [
  run(0, 330),
  [...run(0, 128), ...run(1000, 150)],
  [...run(0, 75), ...run(2000, 200)],
  run(3000, 270),
];
const LENGTHS = [75, 128, 200, 270];

const calls = fc.array(
  fc.record({
    kind: fc.constantFrom(
      ...['restore', 'restore', 'restore', 'restore', 'insert', 'insert', 'match'],
      ...['abort', 'abandon', 'delete', 'clear', 'press', 'drop connection', 'restart'],
    ),
    prompt: fc.constantFrom(...PROMPTS),
    length: fc.constantFrom(...LENGTHS),
  }),
  { minLength: 4, maxLength: 12 },
);

/** A store whose calls take effect when the scheduler says, and fail if it is cut off before. */
function scheduledStore(scheduler, entries) {
  const inner = Object.assign(new MapStore(), { entries: new Map(entries) });
  const waiting = new Set<(error: Error) => void>();
  const scheduled =
    (method) =>
    (...args) =>
      new Promise((resolve, reject) => {
        waiting.add(reject);
        void scheduler.schedule(Promise.resolve(), method).then(() => {
          if (waiting.delete(reject)) resolve(inner[method](...args));
        });
      });
  return {
    ...Object.fromEntries(['get', 'set', 'has', 'delete'].map((name) => [name, scheduled(name)])),
    dropConnection() {
      for (const reject of waiting) reject(new Error('The socket closed'));
      waiting.clear();
    },
  };
}

const allowing = (expected) => (error) => {
  if (!expected.includes(error.code ?? error)) throw error;
};

describeBackends('calls that overlap in any order', (open, backend) => {
  test.each(Object.keys(PLANS))(
    'restore only true prefixes, and leak nothing: %s',
    async (name) => {
      const plan = PLANS[name];
      const device = open({ pageTokens: 16, memoryLimit: 4 * MiB });
      const stored = new MapStore();
      for (const prompt of PROMPTS) {
        for (const length of [128, 200]) {
          await restarting(device, plan, stored).insert(prompt.slice(0, length));
        }
      }
      let tokensChecked = 0;

      const limits = fc.constantFrom(0, 3000, 8000, MiB);
      const property = fc.asyncProperty(
        fc.scheduler(),
        calls,
        limits,
        async (s, list, maxBytes) => {
          const store = scheduledStore(s, stored.entries);
          const start = () => new PrefixCache(device, { maxBytes, namespace: 'model', store });
          let prefixes = start();

          async function restore(cache, tokens, options?) {
            const before = run(9000, 5);
            prefill(cache, before);
            try {
              const reused = await prefixes.restore(cache, tokens, options);
              expectHolds(cache, plan, tokens.slice(0, reused));
              tokensChecked += reused;
            } catch (error) {
              allowing(['ERR_DISPOSED', 'enough'])(error);
              if (!cache.disposed) expectHolds(cache, plan, before);
            }
          }
          const later = (action) => s.schedule(Promise.resolve(), 'later').then(action);
          const actions = {
            restore: (cache, tokens) => restore(cache, [...tokens, 1]),
            abort(cache, tokens) {
              const controller = new AbortController();
              void later(() => controller.abort('enough'));
              return restore(cache, tokens, { signal: controller.signal });
            },
            abandon: (cache, tokens) =>
              Promise.all([restore(cache, tokens), later(() => cache.dispose())]),
            async insert(cache, tokens) {
              await prefixes.restore(cache, tokens);
              prefill(cache, tokens);
              await prefixes.insert(cache, tokens);
            },
            match: (cache, tokens) => prefixes.match(cache, tokens),
            delete: (cache, tokens) =>
              prefixes
                .delete(cache, tokens, { from: tokens.length - 70 })
                .catch(allowing(['ERR_IO'])),
            clear: () => prefixes.clear(),
            // All that counts as evictable has to go for this.
            press() {
              using filler = build(device, { kind: 'hidden', width: 16, dtype: 'f32' });
              filler.initialize(1, 16 * Math.floor(device.memory().availableBytes / 1024));
            },
            'drop connection': () => store.dropConnection(),
            restart() {
              prefixes.dispose();
              prefixes = start();
            },
          };

          const tasks = list.map(({ kind, prompt, length }) =>
            later(async () => {
              using cache = build(device, plan);
              await actions[kind](cache, prompt.slice(0, length));
            }).catch(allowing(['ERR_DISPOSED'])),
          );
          await s.waitFor(Promise.allSettled(tasks).then(() => prefixes.flush()));
          await Promise.all(tasks);

          for (const prompt of PROMPTS) {
            using cache = build(device, plan);
            await s.waitFor(restore(cache, prompt));
          }
          // The write of a prefix cache that was disposed may still be waiting for the store.
          for (; s.count() > 0; await setImmediate()) await s.waitNext(1);
          const { usedBytes, evictableBytes } = device.memory();
          const { bytes } = prefixes.stats();
          prefixes.dispose();
          expect([usedBytes, evictableBytes, bytes <= maxBytes]).toEqual([bytes, bytes, true]);
          expect(device.memory().usedBytes).toBe(0);
        },
      );
      // A failed run leaves memory behind, which would fail every attempt to shrink it.
      await fc.assert(property, {
        ...propertyRuns(backend === 'cpu' ? 25 : 2),
        endOnFailure: true,
      });
      expect(tokensChecked).toBeGreaterThan(500);
    },
  );
});
