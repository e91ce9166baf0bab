// Windows that have not wrapped, and the golden stores that pin how they are kept.

import { cpSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import fc from 'fast-check';
import { DiskStore, PrefixCache } from 'metal-kv';
import { describeBackends } from '../support/devices';
import { fixturePath } from '../support/fixtures';
import { commonLength, run } from '../support/lists';
import { build } from '../support/plans';
import { propertyRuns } from '../support/property';
import { useScratchDirectory } from '../support/scratch';
import { expectHolds, MapStore, prefill, prefixesOn, restarting } from '../support/stores';

const scratch = useScratchDirectory();
const kv = { kind: 'kv', kvHeads: 1, headDim: 2 };

describeBackends('a window that has not wrapped', (open, backend) => {
  test('writes as much as full attention does', async () => {
    const device = open();
    const written = async (plan) => {
      const server = restarting(device, plan, new MapStore());
      const bytes = [];
      for (const length of [300, 350, 400])
        bytes.push((await server.insert(run(0, length))).bytesWritten);
      return bytes;
    };
    expect(await written({ ...kv, window: 396, sinks: 4 })).toEqual(await written(kv));
  });

  const prompts = fc
    .tuple(fc.constantFrom(3, 40, 70, 71, 100, 130, 131, 200), fc.constantFrom(2, 50, 68, 129, 999))
    .map(([length, fork]) => run(0, length).map((at) => (at < fork ? at : at + 1000 * fork)));

  test.each(['memory', 'store'])(
    'goes on from any position, and beside wrapped ones: %s',
    async (tier) => {
      const device = open({ pageTokens: 24 });
      const plan = [kv, { ...kv, window: 66, sinks: 4, contiguous: true }, { ...kv, window: 130 }];
      const lists = fc.array(prompts, { minLength: 1, maxLength: 4 });
      const property = fc.asyncProperty(lists, lists, async (stored, asked) => {
        using prefixes =
          tier === 'store' ? prefixesOn(device, new MapStore(), 0) : prefixesOn(device, undefined);
        for (const tokens of stored) {
          using cache = build(device, plan);
          await prefixes.restore(cache, tokens);
          prefill(cache, tokens);
          await prefixes.insert(cache, tokens);
          await prefixes.flush();
        }
        for (const tokens of [...asked, [...stored[0], ...run(7, 80)]]) {
          const usable = stored.map((other) => {
            const length = Math.min(commonLength(other, tokens), tokens.length - 1);
            return other.length <= 70 || other.length === length ? length : 0;
          });
          using cache = build(device, plan);
          expect(await prefixes.restore(cache, tokens)).toBe(Math.max(...usable));
          prefill(cache, tokens);
          expectHolds(cache, plan, tokens);
        }
      });
      await fc.assert(property, propertyRuns(backend === 'cpu' ? 25 : 2));
    },
  );

  const PLAN = [kv, { ...kv, window: 100, sinks: 2 }];
  const MEDIA = { media: [{ start: 60, end: 66, id: 'golden' }] };
  const serverOn = (directory) =>
    restarting(open(), PLAN, new DiskStore({ directory, maxBytes: 2 ** 20 }), 'golden');
  const filesIn = (directory) =>
    readdirSync(directory)
      .filter((name) => name.endsWith('.metal-kv'))
      .map((name) => [name, readFileSync(join(directory, name), 'hex')]);

  test('is found, and deleted, where version 1 of the store kept it as a checkpoint', async () => {
    cpSync(fixturePath('golden', 'store-v1-unwrapped'), scratch(), { recursive: true });
    const server = serverOn(scratch());
    await server.insert(run(0, 30));
    expect(await server.restore(run(0, 80))).toMatchObject({ reused: 70, damaged: 0 });
    expect(await server.restore(run(0, 50))).toMatchObject({ reused: 30 });

    const device = open();
    const store = new DiskStore({ directory: scratch(), maxBytes: 2 ** 20 });
    using prefixes = new PrefixCache(device, { maxBytes: 0, namespace: 'golden', store });
    using cache = build(device, PLAN);
    await prefixes.delete(cache, run(0, 70), { from: 20 });
    expect(await server.restore(run(0, 80))).toMatchObject({ reused: 20 });
  });

  test('serves shorter prompts, once it is read from such a checkpoint', async () => {
    cpSync(fixturePath('golden', 'store-v1-unwrapped'), scratch(), { recursive: true });
    const store = new DiskStore({ directory: scratch(), maxBytes: 2 ** 20 });
    using prefixes = new PrefixCache(open(), { maxBytes: 2 ** 20, namespace: 'golden', store });
    using cache = build(prefixes.device, PLAN);
    expect(await prefixes.restore(cache, run(0, 80))).toBe(70);
    expect(await prefixes.restore(cache, run(0, 50))).toBe(49);
    expectHolds(cache, PLAN, run(0, 49));
    await prefixes.flush();
  });

  test('is read from version 2, with its media', async () => {
    cpSync(fixturePath('golden', 'store-v2'), scratch(), { recursive: true });
    const server = serverOn(scratch());
    expect(await server.restore(run(0, 69), MEDIA)).toMatchObject({ reused: 68, damaged: 0 });
    expect(await server.restore(run(0, 69))).toMatchObject({ reused: 60 });
  });

  test('is written in version 2, with its media', async () => {
    await serverOn(scratch()).insert(run(0, 70), MEDIA);
    expect(filesIn(scratch())).toEqual(filesIn(fixturePath('golden', 'store-v2')));
  });
});
