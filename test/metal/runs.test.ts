// Packed runs, trees, spans and narrow results, against float64, on every backend.

import { describeBackends } from '../support/devices';
import { chunks, range } from '../support/lists';
import { seeded } from '../support/random';
import { attendHead, dot } from '../support/reference';
import { KiB } from '../support/values';
import { expectedAttention, expectedTopK, Rig, turned } from './operations';

function diceOf(seed) {
  const random = seeded(seed);
  const roll = (sides) => Math.floor(random() * sides);
  return {
    roll,
    pick: (...choices) => choices[roll(choices.length)],
    values: (count) => Array.from({ length: count }, () => 3 * random() - 1.5),
    wholes: (count) => Array.from({ length: count }, () => roll(5) - 2),
  };
}

/** Runs over a grid, with gaps between them. Some are trees, and some have spans. */
function randomRuns({ roll, pick }, rows, columns) {
  const runs = [];
  for (let row = 0; row < rows; row++) {
    for (let column = roll(2); column < columns; column += runs.at(-1).count + pick(0, 0, 1)) {
      const count = Math.min(pick(0, 1, 1, 3, 7, 20), columns - column);
      const start = roll(count);
      const parents = Array.from({ length: count }, (_, i) => i - 1 - roll(Math.min(i + 1, 3)));
      const spans = count ? [[start, start + 1 + roll(count - start)]] : [];
      const kind = pick({}, { parents }, { spans });
      runs.push({ row, column, count, position: pick(0, 2, roll(40), roll(150)), ...kind });
    }
  }
  return runs;
}

function fill(rig, { pick }, runs, planes, draw) {
  const paging = { pageTokens: pick(1, 4, 16), buffers: pick(1, 1, 30) };
  return runs.map((run) => {
    const values = planes.map(({ heads, dim }) => draw((run.position + run.count) * heads * dim));
    return { ...run, ...rig.store(planes, values, paging) };
  });
}

function randomAttention(rig, dice, latent) {
  const { roll, pick, values } = dice;
  const [rows, columns] = pick([1, 30], [2, 9]);
  const float = pick('f32', 'f16', 'bf16');
  const kvHeads = latent ? 1 : pick(1, 2);
  const planes = [0, 1].map(() => {
    const dtype = latent ? float : pick(float, float, 'q8', 'q4');
    return { dtype, heads: kvHeads, dim: dtype.startsWith('q') ? 32 : pick(6, 8, 16, 32) };
  });
  const heads = kvHeads * pick(1, 3, 4);
  const shape = [rows, columns, heads, planes[latent ? 0 : 1].dim];
  const runs = fill(rig, dice, randomRuns(dice, rows, columns), planes, values);
  const lists = Array.from({ length: rows * columns * 12 }, () => roll(pick(8, 40)) - 1);
  const dtype = pick('f32', 'f16', 'bf16');
  const op = {
    planes,
    runs,
    queries: planes
      .slice(0, latent ? 2 : 1)
      .map(({ dim }) =>
        rig.tensor(float, shape.with(3, dim), values(rows * columns * heads * dim)),
      ),
    out: rig.tensor(dtype, shape),
    scale: 0.3,
    softcap: pick(0, 0, 2),
    ...pick({}, { window: pick(2, 20), sinks: pick(0, 4) }),
    sinkLogits: pick(undefined, rig.tensor('f32', [1, 1, 1, heads], values(heads))),
    indices: latent && pick(undefined, rig.tensor('i32', [rows, columns, 1, 12], lists)),
  };
  return { op, shape, dtype };
}

/** Each block of a head times the orthonormal Hadamard matrix, by its definition. */
function hadamard(token, dim) {
  const size = dim & -dim;
  const signOf = (bits) => (bits ? -signOf(bits & (bits - 1)) : 1);
  const rows = range(0, size).map((i) => range(0, size).map((j) => signOf(i & j) / size ** 0.5));
  return chunks(token, size).flatMap((block) => rows.map((row) => dot(row, block)));
}

/** Keys and values with some of: chunks, slopes, turned sinks, rotated planes and exact copies. */
function randomParts(rig, dice) {
  const { roll, pick, values } = dice;
  const [rows, columns] = pick([1, 22], [2, 9]);
  const kvHeads = pick(1, 1, 2);
  const plain = [0, 1].map(() => {
    const dtype = pick('f16', 'q8', 'q4');
    return { dtype, heads: kvHeads, dim: dtype === 'f16' ? pick(10, 16) : pick(32, 32, 64, 96) };
  });
  const planes = plain.map((plane) => ({
    ...plane,
    rotated: plane.dtype !== 'f16' && roll(3) > 0,
  }));
  const copies = plain.map((plane) => ({ ...plane, dtype: 'f16' }));
  const heads = kvHeads * pick(1, 3);
  const shape = [rows, columns, heads, planes[1].dim];
  const places = randomRuns(dice, rows, columns);
  // The copies differ from the tokens, so that a query shows which it has read.
  const copied = fill(rig, dice, places, copies, values);
  const runs = fill(rig, dice, places, plain, values).map((run, index) => ({
    ...run,
    tokens: run.tokens.map((all, i) =>
      planes[i].rotated ? all.map((token) => hadamard(token, planes[i].dim)) : all,
    ),
    exact: { ...copied[index], from: pick(0, 0, roll(run.position + run.count + 1)) },
  }));
  const dtype = pick('f32', 'f16');
  const rope = { frequencies: values(4), interleaved: pick(true, false), offset: roll(3) };
  const op = {
    planes,
    runs,
    queries: [
      rig.tensor(
        dtype,
        shape.with(3, planes[0].dim),
        values(rows * columns * heads * planes[0].dim),
      ),
    ],
    out: rig.tensor(dtype, shape),
    scale: 0.2,
    softcap: pick(0, 0, 2),
    ...pick({}, { window: 16, stride: 16 }, { window: 12, sinks: 3 }, { window: 8, sinks: 4 }),
    sinkLogits: pick(undefined, rig.tensor('f32', [1, 1, 1, heads], values(heads))),
    slopes: pick(
      undefined,
      rig.tensor(
        'f32',
        [1, 1, 1, heads],
        values(heads).map((x) => x / 16),
      ),
    ),
    rope: pick(undefined, rope),
    exact: pick(undefined, { tokens: pick(1, 8), planes: copies }),
  };
  return { op, shape, dtype };
}

/** Beyond the error of f32, a value may be off by only one rounding to `dtype`. */
function expectRoundedOnce(actual, expected, dtype) {
  const unit = { f32: 0, f16: 2 ** -11, bf16: 2 ** -8 }[dtype];
  const isClose = (value, i) => Math.abs(actual[i] - value) <= 1e-5 + unit * Math.abs(value);
  expect(expected.findIndex((value, i) => !isClose(value, i))).toBe(-1);
}

const seeds = (count) => Array.from({ length: count }, (_, i) => i + 1);

describeBackends('runs of queries', (open) => {
  const openAny = ({ pick }) => open(pick({}, { memoryLimit: 256 * KiB }));

  test.each(seeds(30))('attend as in float64 (seed %i)', (seed) => {
    const dice = diceOf(seed);
    using rig = new Rig(openAny(dice));
    const { op, shape, dtype } = randomAttention(rig, dice, seed % 3 === 0);
    rig.attend(op);
    expectRoundedOnce(op.out.read(), expectedAttention(op, shape), dtype);
  });

  // The last two have a tree that begins among turned sinks.
  test.each([...seeds(20), 68, 109])('attend in parts as in float64 (seed %i)', (seed) => {
    const dice = diceOf(seed);
    using rig = new Rig(openAny(dice));
    const { op, shape, dtype } = randomParts(rig, dice);
    rig.attend(op);
    expectRoundedOnce(op.out.read(), expectedAttention(op, shape), dtype);
  });

  test('turn a query by the right angle two billion positions after the sinks', () => {
    using rig = new Rig(open());
    const { values } = diceOf(1);
    const planes = Array(2).fill({ dtype: 'f32', heads: 1, dim: 8 });
    const { pages, tokens } = rig.store(planes, [values(16), values(16)], { pageTokens: 1 });
    const [position, query] = [2 ** 31 - 9, values(8)];
    const rope = { frequencies: [1, 0.3, -0.01, 1e-4], interleaved: false, offset: 0 };
    const out = rig.tensor('f32', [1, 1, 1, 8]);
    rig.attend({
      ...{ planes, out, rope, scale: 1, window: 1, sinks: 1 },
      queries: [rig.tensor('f32', [1, 1, 1, 8], query)],
      runs: [
        { row: 0, column: 0, count: 1, position, pages: [pages[0], { ...pages[1], position }] },
      ],
    });
    const keys = [turned(tokens[0][0], rope, position - 1), tokens[0][1]];
    expectRoundedOnce(out.read(), attendHead(query, keys, tokens[1], { scale: 1 }), 'f32');
  });

  test.each(seeds(6))('attend over pages that they share (seed %i)', (seed) => {
    const dice = diceOf(seed);
    const { pick, values } = dice;
    using rig = new Rig(openAny(dice));
    const planes = Array(2).fill({ dtype: 'f16', heads: 1, dim: pick(6, 8) });
    const store = (count) =>
      rig.store(
        planes,
        [0, 1].map(() => values(count * planes[0].dim)),
        { buffers: pick(1, 30) },
      );
    /** The first tokens of `front`, which are whole pages, and then `back`. */
    const join = (front, tokens, back) => ({
      pages: [
        ...front.pages.slice(0, tokens / 16),
        ...back.pages.map((page) => ({ ...page, position: page.position + tokens })),
      ],
      tokens: front.tokens.map((all, i) => [...all.slice(0, tokens), ...back.tokens[i]]),
    });
    // Two prefixes begin alike. Each run goes on from some pages of one with a page of its own.
    const first = store(800);
    const prefixes = [first, first, join(first, 400, store(400)), store(800)];
    const runs = Array.from({ length: 12 }, (_, row) => {
      const shared = pick(800, 800, 800, 320, 16);
      const kind = pick({ count: 1 }, { count: 2 }, { count: 2, parents: [-1, -1] });
      const position = shared + 5 - kind.count;
      const stored = join(pick(...prefixes), shared, store(5));
      return {
        row,
        column: 0,
        position,
        ...kind,
        ...stored,
        exact: { ...join(prefixes[3], shared, store(5)), from: 0 },
      };
    });
    const heads = pick(1, 4);
    const shape = [12, 2, heads, planes[0].dim];
    const dtype = pick('f32', 'f16');
    const op = {
      planes,
      runs,
      queries: [rig.tensor('f32', shape, values(24 * heads * planes[0].dim))],
      out: rig.tensor(dtype, shape),
      scale: 1,
      slopes: pick(undefined, rig.tensor('f32', [1, 1, 1, heads], Array(heads).fill(2 ** -8))),
      exact: pick(undefined, { tokens: 20, planes }),
      sinkLogits: pick(undefined, rig.tensor('f32', [1, 1, 1, heads], values(heads))),
    };
    rig.attend(op);
    expectRoundedOnce(op.out.read(), expectedAttention(op, shape), dtype);
  });

  test.each(seeds(5))('select logical positions (seed %i)', (seed) => {
    const dice = diceOf(seed);
    using rig = new Rig(openAny(dice));
    const [rows, columns, heads, k] = [2, 9, 3, dice.pick(4, 30)];
    const keys = { dtype: 'f16', heads: 1, dim: 4 };
    const op = {
      keys,
      runs: fill(rig, dice, randomRuns(dice, rows, columns), [keys], dice.wholes),
      queries: rig.tensor(
        'f32',
        [rows, columns, heads, 4],
        dice.wholes(rows * columns * heads * 4),
      ),
      weights: rig.tensor('f32', [rows, columns, 1, heads], dice.wholes(rows * columns * heads)),
      out: rig.tensor('i32', [rows, columns, 1, k]),
    };
    rig.topK(op);
    expect(op.out.read()).toEqual(expectedTopK(op, [rows, columns, heads, k]));
  });

  /** Attention of ones over ones, except for NaNs in the token `poisoned`. */
  function attendOnes(rig, runs, { poisoned = -1, columns = 4, heads = 2, dim = 8 } = {}) {
    const planes = Array(2).fill({ dtype: 'f16', heads: 1, dim });
    const tokens = Array.from({ length: dim * (columns + 2) }, (_, i) =>
      Math.floor(i / dim) === poisoned ? NaN : 1,
    );
    const { pages } = rig.store(planes, [tokens, tokens]);
    const shape = [1, columns, heads, dim];
    const out = rig.tensor('f32', shape);
    rig.attend({
      planes,
      queries: [rig.tensor('f32', shape)],
      out,
      scale: 1,
      runs: runs.map((run) => ({ row: 0, column: 0, count: columns, position: 2, pages, ...run })),
    });
    return out.read().filter((_, i) => i % (heads * dim) === 0);
  }

  test.each([
    { columns: 4 },
    { columns: 40 },
    { columns: 40, dim: 6 },
    { columns: 4, heads: 32 },
    { columns: 4, heads: 32, dim: 6 },
  ])('keep a NaN in one branch from the others, with %j', (sizes) => {
    const { columns } = sizes;
    using rig = new Rig(open());
    const parents = [-1, 0, 0, 1, ...Array(columns - 4).fill(2)];
    const expected = parents.map((_, i) => (i === 1 || i === 3 ? NaN : expect.closeTo(1, 5)));
    expect(attendOnes(rig, [{ parents }], { poisoned: 3, ...sizes })).toEqual(expected);
  });

  test.each([
    [[{ parents: [-1, 1, 0, 0] }], 'ERR_OUT_OF_RANGE', /from 0 to 0 for parent, received 1/],
    [[{ parents: [0, 0, 0, 0] }], 'ERR_INVALID_ARGUMENT', /-1 where there is nothing/],
    [[{ parents: [-1, 0] }], 'ERR_INVALID_ARGUMENT', /a parent for each query/],
    [[{ spans: [[1, 5]] }], 'ERR_OUT_OF_RANGE', /span end/],
    [
      [
        {
          spans: [
            [0, 2],
            [1, 3],
          ],
        },
      ],
      'ERR_OUT_OF_RANGE',
      /span start/,
    ],
    [[{ parents: [-1, 0, 0, 0], spans: [[0, 2]] }], 'ERR_INVALID_ARGUMENT', /not both/],
    [[{ count: 2 }, { column: 1, count: 2 }], 'ERR_INVALID_ARGUMENT', /runs in order/],
    [[{ row: 1 }], 'ERR_OUT_OF_RANGE', /for row/],
  ])('are refused if they are %j', (runs, code, message) => {
    using rig = new Rig(open());
    expect(() => attendOnes(rig, runs)).toThrow(
      expect.objectContaining({ code, message: expect.stringMatching(message) }),
    );
  });
});
