import fc from 'fast-check';
import { filled, write } from '../support/counting';
import { describeBackends } from '../support/devices';
import { expectRejection } from '../support/errors';
import { commonLength, run } from '../support/lists';
import { build } from '../support/plans';
import { propertyRuns } from '../support/property';
import { expectHolds, MapStore, MODELS, prefill, prefixesOn } from '../support/stores';

const PLACEHOLDER = 7;

/**
 * A prompt of text and images, whose tokens are all alike. `seen` is what a model would make of it:
 * one number for each position, which for an image depends on its id and its size.
 */
function promptOf(pieces) {
  const [tokens, seen, media] = [[], [], []];
  for (const [id, length] of pieces) {
    if (id) media.push({ start: tokens.length, end: tokens.length + length, id: `image ${id}` });
    tokens.push(...Array(length).fill(PLACEHOLDER));
    seen.push(...run(0, length).map((i) => (id ? 1e6 * id + 1000 * length + i : 0)));
  }
  const outside = (at) => media.find(({ start, end }) => start < at && at < end)?.start ?? at;
  return { tokens, seen, media, outside };
}

const prompts = fc
  .array(fc.tuple(fc.constantFrom(0, 0, 1, 2), fc.constantFrom(1, 30, 70)), {
    minLength: 1,
    maxLength: 4,
  })
  .map(promptOf);

describeBackends('media', (open, backend) => {
  test.each([
    ['full', 'memory'],
    ['full', 'store'],
    ['hybrid', 'memory'],
    ['hybrid', 'store'],
  ])('are reused as a naive search says: %s, from %s', async (name, tier) => {
    const [device, plan] = [open({ pageTokens: 8 }), MODELS[name]];
    const lists = fc.array(prompts, { minLength: 1, maxLength: 4 });
    const property = fc.asyncProperty(lists, lists, async (stored, asked) => {
      using prefixes =
        tier === 'store' ? prefixesOn(device, new MapStore(), 0) : prefixesOn(device, undefined);
      for (const { tokens, seen, media } of stored) {
        using cache = build(device, plan);
        prefill(cache, seen);
        await prefixes.insert(cache, tokens, { media });
      }
      await prefixes.flush();
      for (const { tokens, seen, media, outside } of [...asked, ...stored]) {
        const common = stored.map((other) => commonLength(seen, other.seen));
        const matched = Math.max(...common);
        const checkpoints = common.filter(
          (at, i) => at === stored[i].seen.length && at < seen.length,
        );
        const reusable =
          name === 'full'
            ? outside(Math.min(matched, seen.length - 1))
            : Math.max(0, ...checkpoints);
        using cache = build(device, plan);
        expect(await prefixes.match(cache, tokens, { media })).toEqual({ matched, reusable });
        expect(await prefixes.restore(cache, tokens, { media })).toBe(reusable);
        expectHolds(cache, plan, seen.slice(0, reusable));
      }
      expect(prefixes.stats().store?.missing ?? 0).toBe(0);
    });
    await fc.assert(property, propertyRuns(backend === 'cpu' ? 20 : 1));
  });

  const { tokens, seen, media } = promptOf([
    [0, 40],
    [1, 100],
    [0, 10],
  ]);

  test('that an insert or maxBytes would cut in two are left out', async () => {
    const device = open();
    for (const [written, pages] of [
      [90, 99],
      [150, 3],
    ]) {
      using cache = build(device, MODELS.full);
      using prefixes = prefixesOn(device, undefined, pages * 32 * cache.bytesPerToken());
      prefill(cache, seen.slice(0, written));
      await prefixes.insert(cache, tokens, { media });
      expect(await prefixes.match(cache, tokens, { media })).toEqual({ matched: 40, reusable: 40 });
    }
  });

  test('whose end the store has lost are left out', async () => {
    const [device, store] = [open(), new MapStore()];
    using prefixes = prefixesOn(device, store, 0);
    using cache = build(device, MODELS.full);
    prefill(cache, seen);
    await prefixes.insert(cache, tokens, { media });
    await prefixes.flush();
    const last = store.keys('chunk').at(-1);
    store.get = async (key) => (key === last ? undefined : store.entries.get(key));
    expect(await prefixes.restore(cache, tokens, { media })).toBe(40);
  });

  test.each([
    ['no medium', [], 3],
    ['a part of it', [{ start: 3, end: 6, id: 'a' }], 3],
    [
      'two media',
      [
        { start: 3, end: 6, id: 'a' },
        { start: 6, end: 8, id: 'b' },
      ],
      3,
    ],
    ['one medium', [{ start: 3, end: 8, id: 'a' }], 10],
    ['a longer medium', [{ start: 2, end: 9, id: 'a' }], 10],
  ])('let a bidirectional span be kept only if one covers it: %s', async (_, media, kept) => {
    const device = open({ pageTokens: 8 });
    using prefixes = prefixesOn(device, undefined);
    using cache = filled(device, 2);
    const pass = (count, bidirectional) => {
      using step = cache.beginStep({ lengths: [count], bidirectional });
      write(cache, run(0, count));
      step.commit();
    };
    pass(4, [{ row: 0, start: 2, end: 4 }]);
    cache.rewind(2);
    cache.beginStep({ lengths: [2], bidirectional: [{ row: 0, start: 2, end: 4 }] }).abort();
    pass(8, [{ row: 0, start: 3, end: 8 }]);
    using copy = cache.fork();
    await prefixes.insert(copy, run(0, 10), { media });
    expect(await prefixes.restore(copy, run(0, 11), { media })).toBe(kept);
  });

  test.each([
    ['cat', 'ERR_INVALID_ARGUMENT', /an array for media/],
    [[null], 'ERR_INVALID_ARGUMENT', /media\[0\]/],
    [[{ start: 3, end: 3, id: 'a' }], 'ERR_INVALID_ARGUMENT', /media\[0\].end/],
    [[{ start: 3, end: 11, id: 'a' }], 'ERR_OUT_OF_RANGE', /at most 10, the length of tokens/],
    [[{ start: 3, end: 5 }], 'ERR_INVALID_ARGUMENT', /media\[0\].id/],
    [[{ start: 3, end: 5, id: 'a'.repeat(4097) }], 'ERR_OUT_OF_RANGE', /at most 4096/],
    [
      [
        { start: 4, end: 6, id: 'a' },
        { start: 3, end: 5, id: 'b' },
      ],
      'ERR_INVALID_ARGUMENT',
      /overlap/,
    ],
    [{ length: 2 ** 32 - 1 }, 'ERR_OUT_OF_RANGE', /at most 16384/],
  ])('are checked: %#', async (bad, code, message) => {
    const device = open();
    using prefixes = prefixesOn(device, undefined);
    using cache = build(device, MODELS.full);
    await expectRejection(prefixes.restore(cache, run(0, 10), { media: bad }), code, message);
  });
});
