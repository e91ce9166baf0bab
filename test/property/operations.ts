// Each operation acts on a real cache and on its twin. `world` has the subjects and the snapshots.

import { Snapshot } from 'metal-kv';
import { expectError } from '../support/errors';
import { layersOf } from '../support/plans';
import { exactInput } from '../support/values';
import { discard } from './discard';
import { BOUND } from './kinds';
import { NaiveLayer } from './naive-layer';
import { step } from './step';
import { Subject, tokenOf } from './subject';

const MAX_ROWS = 4;
const clamp = (value, most) => Math.max(0, Math.min(value, most));
const times = (count, make) => Array.from({ length: count }, make);

function ensureRows(subject, dice) {
  if (subject.lengths.length === 0)
    subject.setBatch(subject.schedule ? 1 : dice.pick([1, 1, 2, 3]));
}

function rewindTwins(subject, positions) {
  const { twins } = subject;
  const possible = twins.every((twin) =>
    twin.rows.every((row, r) => twin.canResume(row.tokens, positions[r])),
  );
  if (possible)
    for (const twin of twins) twin.rows.forEach((row, r) => twin.rewind(row, positions[r]));
  return possible;
}

function addSubject(world, cache, twins) {
  world.subjects.push(new Subject(cache, twins, world.dice));
}

/** Keeps some rows in another order, and now and then repeats one. */
function filter(subject, dice) {
  const keep = subject.lengths
    .map((_, row) => [dice.next(), row])
    .sort()
    .map(([, row]) => row);
  keep.length = dice.int(1, keep.length);
  const repeats = !subject.schedule && keep.length < MAX_ROWS && dice.chance(0.4);
  if (repeats) keep.splice(dice.int(0, keep.length), 0, dice.pick(keep));
  subject.cache[repeats ? 'selectRows' : 'filterRows'](keep);
  for (const twin of subject.twins)
    twin.rows = keep.map((row) => NaiveLayer.copyRow(twin.rows[row]));
  return keep;
}

/** `parts[layer][row]` are saved tokens; a bare layer is null. */
function keepSnapshot(world, snapshot, start, end, parts) {
  expect([snapshot.start, snapshot.end]).toEqual([start, end]);
  world.snapshots.push({ snapshot, start, end, parts });
}

const isBatch = ({ parts }) => parts.some((rows) => rows?.length > 1);

export function restoreAndCompare(subject, saved, target) {
  const { snapshot, start, end, parts } = saved;
  const { cache, twins } = subject;
  let works;
  if (target <= start) {
    works =
      subject.lengths.length > 0
        ? rewindTwins(
            subject,
            subject.lengths.map(() => target),
          )
        : target === 0;
  } else if (isBatch(saved)) {
    works = true;
    twins.forEach(
      (twin, i) => (twin.rows = parts[i].map((tokens) => NaiveLayer.newRow(tokens.slice()))),
    );
  } else {
    const rows = twins.map((twin, i) => twin.restored(parts[i]?.[0], start, target));
    works = target <= end && !rows.includes(null);
    if (works) twins.forEach((twin, i) => (twin.rows = [NaiveLayer.newRow(rows[i])]));
  }
  expect(cache.restore(snapshot, target)).toBe(works);
  return works;
}

export const operations = {
  step,
  discard,

  append({ dice }, subject) {
    ensureRows(subject, dice);
    const columns = Math.min(dice.pick([1, 1, 1, 2, 3, 5, 9, 20, 37]), BOUND - subject.offset);
    if (columns === 0) return;
    subject.append(columns);
    subject.expectView(columns);
  },

  view({ dice }, subject) {
    if (subject.offset > 0) subject.expectView(dice.int(1, Math.min(subject.offset, 7)));
  },

  store({ dice, device }, subject) {
    const { twins, cache } = subject;
    if (twins.length > 1 || twins[0].kind.name !== 'kv' || subject.offset >= BOUND) return;
    const [twin] = twins;
    if (twin.rows.length === 0) subject.setBatch(1);
    const index = dice.int(0, twin.rows.length - 1);
    const row = twin.rows[index];
    const held = row.tokens.flatMap((token, position) => (token ? [position] : []));
    const position = held.length > 0 && dice.chance(0.5) ? dice.pick(held) : row.tokens.length;
    const { planes } = twin.kind;
    const inputs = planes.map(({ shape }) => exactInput([2, ...shape], dice.next));
    const blit = dice.chance(0.6);
    const [key, value] = inputs.map(({ data, shape }, p) =>
      device.tensor(data, shape, blit && planes[p].dtype[0] !== 'q' ? planes[p].dtype : 'f32'),
    );
    const offsets = { keyOffset: key.byteLength / 2, valueOffset: value.byteLength / 2 };
    cache.store({ key, value, ...offsets, position, row: index });
    key.dispose();
    value.dispose();
    const token = tokenOf(
      twin.kind,
      inputs.map(({ data }) => Array.from(data.slice(data.length / 2))),
    );
    if (position < row.tokens.length) {
      row.tokens[position] = token;
      row.chunk = [];
    } else {
      subject.captureScheduled(0, row.tokens, [token]);
      twin.append(row, [token], false);
    }
  },

  rewind({ dice }, subject) {
    const { cache, lengths } = subject;
    if (lengths.length === 0) return;
    const back = (length) =>
      dice.chance(0.15) ? dice.int(-1, length + 1) : Math.max(0, length - dice.int(0, 6));
    const single = dice.chance(0.3) ? back(Math.min(...lengths)) : undefined;
    const positions = lengths.map((length) => single ?? back(length));
    const works = rewindTwins(subject, positions);
    expect([cache.canRewind(single ?? positions), cache.rewind(single ?? positions)]).toEqual([
      works,
      works,
    ]);
  },

  trim({ dice }, subject) {
    const count = dice.int(1, 4);
    const { cache, lengths } = subject;
    if (
      lengths.length > 0 &&
      rewindTwins(
        subject,
        lengths.map((length) => length - count),
      )
    )
      cache.trim(count);
    else expectError(() => cache.trim(count), 'ERR_OUT_OF_RANGE');
  },

  empty({ dice }, subject) {
    const how = dice.pick(['reset', 'clear', 'initialize']);
    const batch = { reset: subject.lengths.length, clear: 0, initialize: dice.int(1, 2) }[how];
    subject.cache[how](
      ...(how === 'initialize' ? [batch, BOUND, { maxChunk: dice.int(1, 9) }] : []),
    );
    subject.setBatch(batch);
    subject.schedule = null;
  },

  fork(world, { cache, twins }) {
    addSubject(
      world,
      cache.fork(),
      twins.map((twin) => twin.withRows(twin.rows)),
    );
  },

  extract(world, { cache, twins, lengths }) {
    if (lengths.length === 0)
      return addSubject(
        world,
        cache.makeEmptyBatch(),
        twins.map((t) => t.withRows([])),
      );
    const row = world.dice.int(0, lengths.length - 1);
    addSubject(
      world,
      cache.extractRow(row),
      twins.map((twin) => twin.withRows([twin.rows[row]])),
    );
  },

  merge({ dice, subjects }, subject) {
    const sources = times(dice.int(1, 2), () => dice.pick(subjects));
    const added = sources.reduce((count, source) => count + (source.lengths.length || 1), 0);
    if (subject.schedule || subject.lengths.length + added > MAX_ROWS) return;
    subject.cache.mergeRows(sources.map((source) => source.cache));
    subject.twins.forEach((twin, i) => {
      const rows = sources.flatMap(({ twins }) =>
        twins[i].rows.length > 0 ? twins[i].rows : [NaiveLayer.newRow()],
      );
      twin.rows = [...twin.rows, ...rows.map(NaiveLayer.copyRow)];
    });
  },

  filter({ dice }, subject) {
    if (subject.lengths.length > 0) filter(subject, dice);
  },

  prefill({ dice }, subject) {
    ensureRows(subject, dice);
    let spans = subject.lengths.map((length) => {
      const start = dice.int(0, 5);
      return [start, start + dice.int(0, Math.min(11, BOUND - length))];
    });
    const lengths = spans.map(([start, end]) => end - start);
    let before = subject.twins.map((twin) => twin.withRows(twin.rows).rows);
    subject.cache.preparePrefill({ lengths, leftPadding: spans.map(([start]) => start) });
    for (let done = 0, columns; done < 16; done += columns) {
      columns = dice.int(1, 9);
      const real = spans.map((span) => span.map((edge) => clamp(edge - done, columns)));
      subject.append(columns, real);
      if (subject.offset > 0) subject.expectView(columns, real);
      if (dice.chance(0.15)) {
        const keep = filter(subject, dice);
        spans = keep.map((row) => spans[row]);
        before = before.map((rows) => keep.map((row) => NaiveLayer.copyRow(rows[row])));
      }
      if (dice.chance(0.1)) {
        subject.twins.forEach((twin, i) => (twin.rows = before[i]));
        expect(subject.cache.rewind(subject.lengths)).toBe(true);
        return subject.forgetScheduled();
      }
    }
    subject.cache.finalizePrefill();
  },

  round({ dice }, subject) {
    const { cache, twins } = subject;
    const rings = twins.filter((twin) => twin.contiguous && twin.windowed);
    const room = Math.min(14, BOUND - subject.offset, ...rings.map((twin) => twin.slack));
    if (room === 0 || subject.lengths.length === 0) return;
    cache.specRoundBegin();
    rewindTwins(subject, subject.lengths);
    subject.inRound = true;
    let drafted = 0;
    for (let columns; drafted < room && (drafted === 0 || dice.chance(0.6)); drafted += columns) {
      columns = dice.int(1, room - drafted);
      subject.append(columns);
      subject.expectView(columns);
      if (dice.chance(0.15)) filter(subject, dice);
    }
    subject.inRound = false;
    const undoes = dice.chance(0.2);
    const keeps = subject.lengths.map(() => (undoes ? 0 : dice.int(0, drafted)));
    if (
      rewindTwins(
        subject,
        subject.lengths.map((length, r) => length - drafted + keeps[r]),
      )
    ) {
      if (undoes) expect(cache.rewind(subject.lengths)).toBe(true);
      else cache.specRoundRollback(keeps);
    } else {
      expect(twins.some((twin) => twin.recurrent)).toBe(true);
      expectError(() => cache.specRoundRollback(keeps), 'ERR_STATE', /recurrent/);
      cache.specRoundCommit();
      rewindTwins(subject, subject.lengths);
    }
    for (const twin of twins) for (const row of twin.rows) twin.forget(row);
    subject.forgetScheduled();
  },

  snapshot(world, { cache, twins, lengths, offset }) {
    const start = lengths.length === 1 && world.dice.chance(0.5) ? world.dice.int(0, offset) : 0;
    const snapshot = cache.snapshot(start);
    if (start === offset) return expect(snapshot).toBeNull();
    const parts = twins.map((twin) =>
      twin.rows.map(({ tokens }) => twin.capture(tokens, start, tokens.length)),
    );
    keepSnapshot(world, snapshot, start, offset, parts);
  },

  restore({ dice, snapshots }, subject) {
    const saved = dice.pick(snapshots);
    if (!saved || (saved.start > 0 && subject.lengths.length > 1)) return;
    if (isBatch(saved) && subject.schedule) return;
    const target = isBatch(saved) || dice.chance(0.5) ? saved.end : saved.end + 1 - dice.int(0, 8);
    restoreAndCompare(subject, saved, target);
  },

  splitAndMerge(world, { twins }) {
    const { dice, snapshots } = world;
    const saved = snapshots.at(-1);
    if (!saved || isBatch(saved) || saved.end - saved.start < 2) return;
    const { start, end, parts } = snapshots.pop();
    const at = dice.int(start + 1, end - 1);
    const [before, after] = saved.snapshot.split(at);
    if (dice.chance(0.5))
      return keepSnapshot(world, Snapshot.merge(before, after), start, end, parts);
    const cut = (from, to) => (rows, i) => [twins[i].capture(rows[0], from, to)];
    keepSnapshot(
      world,
      before,
      start,
      at,
      parts.map((rows, i) => (twins[i].windowed ? null : cut(start, at)(rows, i))),
    );
    keepSnapshot(
      world,
      after,
      at,
      end,
      parts.map((rows, i) => (twins[i].windowed ? rows : cut(at, end)(rows, i))),
    );
  },

  schedule(world, subject) {
    const { cache, schedule, offset } = subject;
    if (!schedule) {
      if (subject.lengths.length > 1) return;
      const offsets = times(3, () => offset + world.dice.int(0, 25)).sort((a, b) => a - b);
      cache.prepareSnapshots(offsets);
      subject.schedule = { start: offset, offsets, captures: offsets.map(() => []) };
      return operations.append(world, subject);
    }
    cache.takeSnapshots().forEach((snapshot, i) => {
      const { start, offsets, captures } = schedule;
      if (!captures[i].some(Boolean)) return expect(snapshot).toBeNull();
      const parts = layersOf(cache).map((_, layer) => captures[i][layer] && [captures[i][layer]]);
      keepSnapshot(world, snapshot, i > 0 ? offsets[i - 1] : start, offsets[i], parts);
    });
    subject.schedule = null;
  },

  dispose({ dice, subjects, snapshots }) {
    if (subjects.length > 1)
      subjects.splice(dice.int(0, subjects.length - 1), 1)[0].cache.dispose();
    if (dice.chance(0.5)) snapshots.shift()?.snapshot.dispose();
  },
};
