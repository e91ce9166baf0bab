// A random step on a cache and its twin: packed rows, trees, spans, aborts and a full device.

import { contextOf } from '../../lib/device/device';
import { Tensor } from '../../lib/device/tensor';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { layersOf, observe } from '../support/plans';
import { BOUND } from './kinds';
import { copiesFrom, sightOf } from './subject';

/** What one row brings. `parents` and `spans` count from its first token of the step. */
function drawRow(dice, mayBranch) {
  const count = dice.pick([0, 1, 1, 1, 2, 3, 5, 9, 20, 37]);
  const row = { count, parents: null, spans: [] };
  if (mayBranch && dice.chance(0.3)) {
    row.parents = range(0, count).map((token) => dice.int(Math.max(-1, token - 4), token - 1));
  } else {
    for (let at = 0; at < count && dice.chance(0.3); at = row.spans.at(-1).end) {
      const start = dice.int(at, count - 1);
      row.spans.push({ start, end: dice.int(start + 1, count) });
    }
  }
  return row;
}

/** The tokens from the root down to `token`. */
function pathTo({ parents }, token) {
  return token < 0 ? [] : [...pathTo({ parents }, parents ? parents[token] : token - 1), token];
}

/** What one of the step's queries sees, of the tokens held and those added. */
function seenBy(twin, from, held, added, row, token) {
  const line = [...held, ...pathTo(row, token).map((index) => added[index])];
  const position = line.length - 1;
  const seen = new Map(twin.seenBy(position, position).map((at) => [at, line[at]]));
  const span = row.spans.find(({ start, end }) => start <= token && token < end);
  for (const i of span ? range(span.start, span.end) : []) seen.set(held.length + i, added[i]);
  const inOrder = [...seen].sort(([a], [b]) => a - b);
  return sightOf(twin, from, position, inOrder);
}

/** Whether the step would pass a bound, or overwrite the window of a contiguous ring. */
function passesBound(twins, lengths, rows) {
  return rows.some(({ count }, r) => {
    const end = lengths[r] + count;
    const loses = (twin) =>
      twin.contiguous &&
      Math.max(twin.sinks, twin.neededAt(lengths[r])[twin.sinks] ?? 0) <
        end - twin.window - twin.slack;
    return end > BOUND || twins.some(loses);
  });
}

/** A tensor that leaves the device about as much as the step needs. */
function ballastFor(device, dice, needed) {
  const left = Math.max(0, needed * dice.pick([0, 0.5, 1, 1, 2]) + dice.pick([-256, 0, 0, 16384]));
  const bytes = Math.max(0, device.memory().availableBytes - left);
  return Tensor.allocate(contextOf(device), [Math.floor(bytes / 4)], 'f32');
}

/** Gives a layer its tokens, and gives those of each row. A state that was not given is a hole. */
function appendTo(subject, layer, twin, rows, step, isFull) {
  const { inputs, tokenAt, vectors } = subject.draw(twin, 1, step.tokens);
  const withIntermediates = !isFull && subject.dice.chance(0.6);
  if (twin.recurrent) {
    const statesAfter = (tokens) =>
      twin.kind.planes.map(({ shape }, p) => ({
        data: rows.flatMap(({ count }, r) =>
          count > 0
            ? vectors[p][step.starts[r] + Math.min(tokens, count) - 1]
            : new Array(shape.reduce((a, b) => a * b)).fill(NaN),
        ),
        shape: [rows.length, ...shape],
      }));
    const longest = Math.max(1, ...rows.map(({ count }) => count));
    const intermediates = range(1, withIntermediates ? longest : 1).map((tokens) => ({
      tokens,
      states: statesAfter(tokens),
    }));
    layer.update(statesAfter(longest), undefined, { intermediates });
  } else {
    const tensors = [];
    layer.append(...inputs.map((input) => (isFull ? input : subject.disguise(input, tensors))));
    for (const tensor of tensors) tensor.dispose();
  }
  return rows.map(({ count }, r) =>
    range(0, count).map((i) =>
      !twin.recurrent || withIntermediates || i === count - 1
        ? tokenAt(0, step.starts[r] + i)
        : undefined,
    ),
  );
}

function expectAttention(subject, layer, twin, rows, added) {
  if (twin.recurrent || twin.kind.name === 'hidden') return;
  const seen = rows.flatMap((row, r) =>
    range(0, row.count).map((token) =>
      seenBy(twin, copiesFrom(layer, r), twin.rows[r].tokens, added[r], row, token),
    ),
  );
  subject.expectAttention(layer, twin, [seen]);
}

function commit(subject, step, rows, added) {
  const { twins, dice } = subject;
  let paths = rows.map((row) =>
    pathTo(row, row.parents || dice.chance(0.4) ? dice.int(-1, row.count - 1) : row.count - 1),
  );
  const keep = () => paths.map((path, r) => (rows[r].parents ? path : path.length));
  const lacksState = (byRow) => paths.some((path, r) => path.length && !byRow[r][path.at(-1)]);
  if (added.some(lacksState)) {
    expectError(() => step.commit(keep()), 'ERR_STATE', /recurrent/);
    paths = rows.map(({ count }) => range(0, count));
  }
  step.commit(keep());

  twins.forEach((twin, index) => {
    twin.rows.forEach((row, r) => {
      const before = row.tokens.length;
      const kept = paths[r].map((token) => added[index][r][token]);
      subject.captureScheduled(index, row.tokens, kept);
      // A contiguous ring has given slots to the rejected tokens too.
      const rejected = added[index][r].slice(kept.length);
      twin.append(row, [...kept, ...rejected], true);
      twin.rewind(row, before + kept.length);
      twin.forget(row);
    });
  });
}

export function step({ dice, device }, subject) {
  const { cache, twins } = subject;
  const hadRows = subject.lengths.length > 0;
  const lengths = hadRows
    ? subject.lengths
    : range(0, subject.schedule ? 1 : dice.int(1, 3)).fill(0);
  const mayBranch = !twins.some((twin) => twin.recurrent);
  const rows = lengths.map(() => drawRow(dice, mayBranch));
  // Recurrent state alone has no bound, and the other operations count on one.
  if (twins.every((twin) => twin.recurrent) && passesBound(twins, lengths, rows)) return;
  const options = {
    lengths: rows.map(({ count }) => count),
    parents: rows.map(({ parents }) => parents),
    bidirectional: rows.flatMap(({ spans }, row) =>
      spans.map(({ start, end }) => ({
        row,
        start: lengths[row] + start,
        end: lengths[row] + end,
      })),
    ),
  };

  const before = { seen: observe(cache), usedBytes: device.memory().usedBytes };
  const expectUnchanged = () =>
    expect({ seen: observe(cache), usedBytes: device.memory().usedBytes }).toEqual(before);
  const needed = cache.bytesNeeded(options.lengths);
  const isFull = dice.chance(0.4);
  const ballast = isFull ? ballastFor(device, dice, needed) : undefined;
  const memory = device.memory();
  const fits = cache.canStep(options.lengths);
  expect(device.memory()).toEqual(memory);
  const tooLong = passesBound(twins, lengths, rows);
  if (tooLong || !isFull) expect(fits).toBe(!tooLong);
  if (!fits) {
    expectError(() => cache.beginStep(options), tooLong ? 'ERR_CAPACITY' : 'ERR_OUT_OF_MEMORY');
    ballast?.dispose();
    return expectUnchanged();
  }

  using step = cache.beginStep(options);
  expect(device.memory().usedBytes - memory.usedBytes).toBe(needed);
  expect([...step.positions]).toEqual(
    rows.flatMap((row, r) =>
      range(0, row.count).map((i) => lengths[r] + pathTo(row, i).length - 1),
    ),
  );
  if (!hadRows) subject.setBatch(rows.length);

  // On a full device the appends must still work.
  const aborts = dice.chance(0.3);
  const layers = layersOf(cache).slice(0, aborts ? dice.int(0, twins.length) : undefined);
  const added = layers.map((layer, i) => appendTo(subject, layer, twins[i], rows, step, isFull));
  ballast?.dispose();
  layers.forEach((layer, i) => expectAttention(subject, layer, twins[i], rows, added[i]));
  if (!aborts) return commit(subject, step, rows, added);
  step.abort();
  if (!hadRows) subject.setBatch(0);
  expectUnchanged();
}
