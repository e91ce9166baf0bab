// Conversations, as they grow turn by turn.

import { ModelCache, PrefixCache, RecurrentCache } from 'metal-kv';
import { labels, tinyCache, write } from '../support/counting';
import { describeBackends } from '../support/devices';
import { expectRejection } from '../support/errors';
import { range, run } from '../support/lists';
import { MiB } from '../support/values';

/** Of a tiny cache. */
const PAGE_BYTES = 32 * 8;

const MODELS = {
  full: (device) => [tinyCache(device)],
  contiguous: (device) => [tinyCache(device, { contiguous: true, maxTokens: 4000 })],
  unwrapped: (device) => [tinyCache(device, { window: 4000 })],
  sliding: (device) => [tinyCache(device), tinyCache(device, { window: 64 })],
  hybrid: (device) => [tinyCache(device), new RecurrentCache(device, { shapes: [[1]] })],
};

describeBackends('a conversation', (open) => {
  const prefixesOn = (device, maxBytes = 16 * MiB) =>
    new PrefixCache(device, { maxBytes, namespace: 'test' });

  /** One request, whose labels are its tokens. `ends` says where it inserts. Gives what it reused. */
  async function serve(prefixes, name, tokens, ends?) {
    using cache = new ModelCache(MODELS[name](prefixes.device));
    const reused = await prefixes.restore(cache, tokens);
    if (reused > 0) expect(labels(cache.layers[0])).toEqual([tokens.slice(0, reused)]);
    for (const end of ends ? await ends(cache) : [tokens.length]) {
      write(cache, tokens.slice(cache.offset, end));
      await prefixes.insert(cache, tokens);
    }
    expect(prefixes.stats().bytes).toBeLessThanOrEqual(prefixes.maxBytes);
    return reused;
  }

  const advised = (prefixes, name, tokens, boundaries?) =>
    serve(prefixes, name, tokens, (cache) => prefixes.checkpoints(cache, tokens, { boundaries }));

  test.each([
    ['full', [0, 100, 200, 300, 384, 384]],
    ['contiguous', [0, 100, 200, 300, 384, 384]],
    ['unwrapped', [0, 100, 200, 300, 384, 384]],
    ['sliding', [0, 100, 200, 200, 200, 200]],
    ['hybrid', [0, 100, 200, 300, 300, 300]],
  ])('that outgrows maxBytes keeps the longest beginning that fits: %s', async (name, wanted) => {
    using prefixes = prefixesOn(open(), 12 * PAGE_BYTES);
    const reused = [];
    for (const turn of range(1, 7)) reused.push(await serve(prefixes, name, run(0, 100 * turn)));
    expect(reused).toEqual(wanted);
  });

  test.each([
    ['full', 640],
    ['unwrapped', 640],
    ['sliding', 544],
    ['hybrid', 608],
  ])('whose first prompt is too large keeps what fits: %s', async (name, least) => {
    using prefixes = prefixesOn(open(), 20 * PAGE_BYTES);
    await advised(prefixes, name, run(5000, 100));
    await advised(prefixes, name, run(0, 672));
    expect(await advised(prefixes, name, run(0, 700))).toBeGreaterThanOrEqual(least);
  });

  test('gives up only as much of an older one as it needs', async () => {
    using prefixes = prefixesOn(open(), 10 * PAGE_BYTES);
    await serve(prefixes, 'full', run(0, 320));
    await serve(prefixes, 'full', run(1000, 64));
    expect(await serve(prefixes, 'full', run(0, 320))).toBe(256);
  });

  test.each(['full', 'contiguous', 'unwrapped'])(
    'of short turns holds each page once: %s',
    async (name) => {
      const device = open();
      using prefixes = prefixesOn(device);
      let length = 0;
      for (const turn of range(0, 40))
        await serve(prefixes, name, run(0, (length += 1 + ((turn * 7) % 23))));
      const bytes = Math.ceil(length / 32) * PAGE_BYTES;
      expect([prefixes.stats().bytes, device.memory().usedBytes]).toEqual([bytes, bytes]);
    },
  );

  test('whose turns each drop the end of the last leaves its row on whole pages', async () => {
    const device = open();
    using cache = tinyCache(device);
    {
      using prefixes = prefixesOn(device);
      for (const turn of range(1, 31)) await serve(prefixes, 'full', [...run(0, 20 * turn), 9000]);
      using model = new ModelCache([tinyCache(device)]);
      await prefixes.restore(model, run(0, 601));
      cache.mergeRows(model.layers);
    }
    expect(labels(cache)).toEqual([run(0, 600)]);
    expect(device.memory().usedBytes).toBe(Math.ceil(600 / 32) * PAGE_BYTES);
  });

  test('copies of a contiguous row only the page where it goes on, and what is new', async () => {
    const device = open();
    using prefixes = prefixesOn(device);
    using cache = tinyCache(device, { contiguous: true, maxTokens: 4000 });
    write(cache, run(0, 3000));
    await prefixes.insert(cache, run(0, 3000));
    write(cache, run(3000, 10));
    const before = device.stats().bytesCopied;
    await prefixes.insert(cache, run(0, 3010));
    expect(device.stats().bytesCopied - before).toBe((3010 - 2976) * 8);
    expect(await prefixes.restore(cache, run(0, 3011))).toBe(3010);
    expect(labels(cache)).toEqual([run(0, 3010)]);
  });

  test.each(['sliding', 'hybrid'])(
    'whose template drops its thinking reuses each question: %s',
    async (name) => {
      using prefixes = prefixesOn(open());
      const [assistant, think] = [9000, 9001];
      const history = [];
      const reused = [];
      for (const turn of range(0, 4)) {
        history.push(...run(200 * turn, 100));
        reused.push(
          await advised(prefixes, name, [...history, assistant, think, 0], [history.length]),
        );
        history.push(assistant, ...run(200 * turn + 100, 19));
      }
      expect(reused).toEqual([0, 100, 220, 340]);
    },
  );

  test('is told to insert where prompts part, at its boundaries, and before its last token', async () => {
    const device = open();
    using prefixes = prefixesOn(device);
    await serve(prefixes, 'hybrid', run(0, 50));
    await serve(prefixes, 'hybrid', run(0, 150));
    const tokens = [...run(0, 100), ...run(500, 100)];
    const ask = async (name, options?) => {
      using cache = new ModelCache(MODELS[name](device));
      await prefixes.restore(cache, tokens);
      return await prefixes.checkpoints(cache, tokens, options);
    };
    expect(await ask('hybrid')).toEqual([100, 199]);
    expect(await ask('hybrid', { boundaries: [200, 170, 20, 70, 170] })).toEqual([
      70, 100, 170, 199,
    ]);
    const media = [{ start: 160, end: 180, id: 'cat' }];
    expect(await ask('hybrid', { boundaries: [170], media })).toEqual([100, 160, 199]);
    using batch = new ModelCache(MODELS.sliding(device));
    write(batch, run(0, 190));
    batch.selectRows([0, 0]);
    batch.rewind([190, 0]);
    expect(await prefixes.checkpoints(batch, run(900, 200), { row: 1, boundaries: [20] })).toEqual([
      20, 199,
    ]);
    await expectRejection(prefixes.checkpoints(batch, tokens), 'ERR_INVALID_ARGUMENT', /give row/);
    for (const name of ['full', 'unwrapped'])
      expect(await ask(name, { boundaries: [70] })).toEqual([200]);
    await expectRejection(
      ask('full', { boundaries: [201] }),
      'ERR_OUT_OF_RANGE',
      /boundaries\[0\]/,
    );
  });
});
