import fc from 'fast-check';
import { ModelCache, PrefixCache, RecurrentCache } from 'metal-kv';
import { stackOf } from '../../lib/caches/cache';
import { Chain } from '../../lib/prefix/chain';
import { checkPrompt } from '../../lib/prefix/prompt';
import { schemesOf } from '../../lib/prefix/scheme';
import { filled, labels, tinyCache, write } from '../support/counting';
import { describeBackends } from '../support/devices';
import { expectError, expectRejection } from '../support/errors';
import { commonLength, range } from '../support/lists';
import { propertyRuns } from '../support/property';
import { take } from '../support/values';

const WINDOW = 6;
const ring = (device, options) => tinyCache(device, { window: WINDOW, ...options });
const recurrent = (device) => new RecurrentCache(device, { shapes: [[1]] });

/** Each model's layers, and whether it can go on from `length` tokens of a prompt inserted at `end`. */
const MODELS = {
  full: [
    (device) => [tinyCache(device), tinyCache(device, { contiguous: true, maxTokens: 999 })],
    () => true,
  ],
  windowed: [
    (device) => [tinyCache(device), ring(device), ring(device, { contiguous: true })],
    (length, end) => length === end || end <= WINDOW,
  ],
  hybrid: [
    (device) => [tinyCache(device), ring(device), recurrent(device)],
    (length, end) => length === end,
  ],
};

/** Like real K/V, each label depends on the salt and on every token up to its own. */
function labelsOf(tokens, salt) {
  let hash = salt ? 7 : 1;
  return tokens.map((token) => (hash = (hash * 31 + token + 1) % 65521));
}

const contentsOf = (model) =>
  model.layers.map((layer) => (layer.shapes ? take(layer.fetch().states[0]) : labels(layer)));

describeBackends('PrefixCache', (open) => {
  const prefixesOn = (device, maxBytes = 2 ** 24) =>
    new PrefixCache(device, { maxBytes, namespace: 'test' });

  /** Each request keeps part of an earlier prompt, and adds tokens of its own. */
  const requests = fc.array(
    fc.record({
      parent: fc.nat(),
      keep: fc.oneof(fc.nat(20), fc.constant(Infinity)),
      more: fc.array(fc.nat(1), { minLength: 1, maxLength: 9 }),
      salt: fc.constantFrom(undefined, undefined, 'tenant'),
    }),
    { maxLength: 25, size: 'max' },
  );

  test.each(Object.keys(MODELS))(
    'it restores the longest usable prefix of a %s model',
    async (name) => {
      const [makeLayers, canResume] = MODELS[name];
      const device = open({ pageTokens: 4 });
      const limits = fc.oneof(fc.constant(2 ** 24), fc.integer({ min: 0, max: 1500 }));
      const property = fc.asyncProperty(requests, limits, async (list, maxBytes) => {
        using prefixes = prefixesOn(device, maxBytes);
        const inserted = [];
        for (const { parent, keep, more, salt } of list) {
          const tokens = [
            ...(inserted[parent % inserted.length]?.tokens.slice(0, keep) ?? []),
            ...more,
          ];
          let [matched, reusable] = [0, 0];
          for (const earlier of inserted.filter((entry) => entry.salt === salt)) {
            const common = commonLength(earlier.tokens, tokens);
            const length = Math.min(common, tokens.length - 1);
            matched = Math.max(matched, common);
            if (canResume(length, earlier.tokens.length)) reusable = Math.max(reusable, length);
          }
          {
            using model = new ModelCache(makeLayers(device));
            using cold = model.makeEmptyBatch();
            const match = await prefixes.match(model, tokens, { salt });
            const reused = await prefixes.restore(model, tokens, { salt });
            expect([model.offset, match.reusable]).toEqual([reused, reused]);
            if (prefixes.stats().evictions === 0 && maxBytes > 1500)
              expect(match).toEqual({ matched, reusable });
            else expect(reused).toBeLessThanOrEqual(reusable);

            const all = labelsOf(tokens, salt);
            if (reused > 0) write(cold, all.slice(0, reused));
            if (reused > 0) expect(contentsOf(model)).toEqual(contentsOf(cold));
            write(model, all.slice(reused));
            await prefixes.insert(model, tokens, { salt });
            inserted.push({ tokens, salt });
          }
          expect(prefixes.stats().bytes).toBe(device.memory().usedBytes);
          expect(prefixes.stats().bytes).toBeLessThanOrEqual(maxBytes);
        }
      });
      await fc.assert(property, propertyRuns(25));
    },
  );

  test('100 conversations hold their system prompt once', async () => {
    const device = open();
    using prefixes = prefixesOn(device);
    const before = device.stats().bytesCopied;
    for (const user of range(0, 100)) {
      const tokens = [...range(0, 2048), 5000 + user, 1];
      using cache = tinyCache(device);
      write(cache, tokens.slice(await prefixes.restore(cache, tokens)));
      await prefixes.insert(cache, tokens);
    }
    const bytes = (2048 + 100 * 32) * 8;
    expect(prefixes.stats()).toMatchObject({
      hits: 99,
      misses: 1,
      tokensQueried: 100 * 2050,
      tokensReused: 99 * 2048,
      bytes,
      entries: 101,
    });
    expect([device.memory().usedBytes, device.stats().bytesCopied]).toEqual([bytes, before]);
  });

  test('the least recently used goes first', async () => {
    const device = open();
    using prefixes = prefixesOn(device, 3 * 32 * 8);
    using target = tinyCache(device);
    const insert = async (first) => {
      using cache = filled(device, 32, {}, first);
      await prefixes.insert(cache, range(first, first + 32));
    };
    for (const first of [100, 200, 300]) await insert(first);
    await prefixes.restore(target, range(100, 110));
    await insert(400);
    const matches = await Promise.all(
      [100, 200, 300, 400].map((first) => prefixes.match(target, [first, 0])),
    );
    expect(matches.map(({ matched }) => matched)).toEqual([1, 0, 1, 1]);
    expect(prefixes.stats().evictions).toBe(1);
  });

  test('a long conversation gives up its old checkpoints before its newest turn', async () => {
    const device = open();
    using model = new ModelCache([
      tinyCache(device),
      new RecurrentCache(device, { shapes: [[1000]] }),
    ]);
    using prefixes = prefixesOn(device, 14000);
    for (const turn of range(1, 11)) {
      write(model.layers[0], range(0, 32));
      model.layers[1].update([new Float32Array(1000)], 32);
      await prefixes.insert(model, range(0, 32 * turn));
    }
    expect(await prefixes.match(model, range(0, 321))).toEqual({ matched: 320, reusable: 320 });
    expect(await prefixes.match(model, range(0, 100))).toEqual({ matched: 100, reusable: 0 });
  });

  test('overlapping calls are safe: tokens are copied, state is captured, the target is locked', async () => {
    const device = open();
    using prefixes = prefixesOn(device);
    using source = filled(device, 10);
    using first = filled(device, 3, {}, 50);
    const second = tinyCache(device);
    const tokens = Uint32Array.from(range(0, 12));
    const calls = [prefixes.insert(source, tokens), prefixes.restore(first, tokens)];
    const abandoned = prefixes.restore(second, tokens);
    const twice = prefixes.restore(first, tokens);
    tokens.fill(99);
    source.reset();
    write(source, range(70, 80));
    second.dispose();
    for (const call of [() => write(first, [1]), () => first.reset(), () => first.fork()]) {
      expectError(call, 'ERR_STATE', /await it/);
    }
    await Promise.all([
      expectRejection(abandoned, 'ERR_DISPOSED'),
      expectRejection(twice, 'ERR_STATE'),
    ]);
    expect([(await Promise.all(calls))[1], labels(first)]).toEqual([10, [range(0, 10)]]);
    expect([await prefixes.restore(first, BigInt64Array.of(5n, 6n)), first.offset]).toEqual([0, 0]);
  });

  test.each(Object.keys(MODELS))('it keeps one row of a batch: %s', async (name) => {
    const device = open({ pageTokens: 4 });
    using prefixes = prefixesOn(device);
    using batch = new ModelCache(MODELS[name][0](device));
    const prompts = [range(0, 20), range(100, 105), range(200, 213)];
    for (const tokens of prompts) {
      using row = batch.makeEmptyBatch();
      write(row, tokens);
      batch.mergeRows([row]);
    }
    await expectRejection(
      prefixes.insert(batch, prompts[0], { row: 3 }),
      'ERR_OUT_OF_RANGE',
      /row/,
    );
    await expectRejection(prefixes.insert(batch, prompts[1], { row: 2 }), 'ERR_SHAPE_MISMATCH');
    for (const row of [1, 2]) {
      await prefixes.insert(batch, prompts[row], { row });
      using restored = batch.makeEmptyBatch();
      using expected = batch.extractRow(row);
      expect(await prefixes.restore(restored, [...prompts[row], 0])).toBe(prompts[row].length);
      expect(contentsOf(restored)).toEqual(contentsOf(expected));
    }
  });

  test('an insert with no room for its copy does not evict the beginning of its own prompt', async () => {
    const device = open({ memoryLimit: 2 ** 22 });
    using prefixes = prefixesOn(device);
    using cache = tinyCache(device, { contiguous: true, maxTokens: 4096 });
    write(cache, range(0, 2048));
    await prefixes.insert(cache, range(0, 2048));
    write(cache, range(2048, 4096));
    using filler = tinyCache(device);
    filler.initialize(1, (device.memory().availableBytes - 3072 * 8) / 8);
    await expectRejection(prefixes.insert(cache, range(0, 4096)), 'ERR_OUT_OF_MEMORY');
    expect(prefixes.stats().evictions).toBe(0);
    expect(await prefixes.restore(cache, range(0, 4096))).toBe(2048);
  });

  test('state that starts past what is known of its prompt is refused', () => {
    const device = open();
    using cache = filled(device, 100);
    const stack = stackOf(cache);
    const [scheme] = schemesOf(stack);
    const chain = new Chain(scheme, checkPrompt('test', range(0, 100), {}));
    const ends = [
      [0, 30],
      [31, 100],
      [30, 100],
    ].map(([start, end]) => {
      chain.add(scheme.capture(stack, 0, start, end));
      return chain.reusable;
    });
    chain.release();
    expect(ends).toEqual([30, 30, 100]);
  });

  test('bad calls are rejected, and change nothing', async () => {
    const device = open();
    const prefixes = prefixesOn(device);
    using cache = filled(device, 4);
    using batch = cache.fork();
    batch.mergeRows([cache]);
    await expectRejection(prefixes.insert(cache, [1, 2]), 'ERR_SHAPE_MISMATCH', /at least 4/);
    await expectRejection(
      prefixes.insert(batch, range(0, 4)),
      'ERR_INVALID_ARGUMENT',
      /extractRow/,
    );
    await expectRejection(prefixes.restore(cache, [1, -2]), 'ERR_INVALID_ARGUMENT', /tokens\[1\]/);
    await expectRejection(prefixes.match(cache, Array(2 ** 32 - 1)), 'ERR_OUT_OF_RANGE', /2\^26/);
    await expectRejection(prefixes.restore(cache, 'text'), 'ERR_INVALID_ARGUMENT', /tokens/);
    await expectRejection(
      prefixes.restore(cache, [1], { salt: 1 }),
      'ERR_INVALID_ARGUMENT',
      /salt/,
    );
    await expectRejection(prefixes.restore(tinyCache(open()), [1]), 'ERR_INCOMPATIBLE');
    for (const namespace of [undefined, '']) {
      const make = () => new PrefixCache(device, { maxBytes: 1, namespace });
      expectError(make, 'ERR_INVALID_ARGUMENT', /namespace/);
    }
    expect(prefixes.stats()).toMatchObject({ hits: 0, misses: 0, entries: 0 });
    const pending = prefixes.restore(cache, [1, 2]);
    prefixes.dispose();
    await expectRejection(pending, 'ERR_DISPOSED');
    expect(labels(cache)).toEqual([range(0, 4)]);
  });
});
