// A random context shift on a cache and its twin.

import { expectError } from '../support/errors';
import { stored, turned } from '../support/reference';
import { NaiveLayer } from './naive-layer';
import { drawRope } from './subject';

const ROPE_PLANES = { kv: 0, mla: 1 };

/** Quarter turns only swap values and signs, so the twin can tell exactly what is stored afterwards. */
function ropeFor({ name, options, planes }, dice) {
  if (!(name in ROPE_PLANES) || options.dsa || options.rotate || dice.chance(0.2)) return null;
  return drawRope(
    dice,
    planes[ROPE_PLANES[name]].shape.at(-1),
    () => (dice.int(1, 3) * Math.PI) / 2,
  );
}

function turnToken({ name, options, planes }, rope, by, token) {
  if (!rope) return token;
  const p = ROPE_PLANES[name];
  const { shape, dtype } = planes[p];
  const turn = (vector) => turned(vector, shape.at(-1), rope, by).map(Math.fround);
  const exact = token.exact.with(p, turn(token.exact[p]));
  return Object.assign(token.with(p, stored(turn(token[p]), dtype, options)), { exact });
}

export function discard({ dice }, subject) {
  const { cache, twins, lengths } = subject;
  if (lengths.length === 0) return;
  const row = dice.chance(0.5) ? dice.int(0, lengths.length - 1) : undefined;
  const rows = row === undefined ? [...lengths.keys()] : [row];
  const shortest = Math.min(...rows.map((r) => lengths[r]));
  if (shortest === 0) return;
  const start = dice.int(0, shortest - 1);
  const end = dice.int(start + 1, dice.chance(0.5) ? shortest : Math.min(shortest, start + 4));
  const ropes = twins.map(({ kind }) => ropeFor(kind, dice));
  const run = () => cache.discard(start, end, { row, rope: twins.length > 1 ? ropes : ropes[0] });
  if (twins.some((twin) => twin.recurrent)) return expectError(run, 'ERR_UNSUPPORTED', /recurrent/);

  const results = twins.map((twin, i) => {
    const turn = (token) => turnToken(twin.kind, ropes[i], start - end, token);
    return rows.map((r) => twin.discarded(twin.rows[r], start, end, turn));
  });
  if (results.flat().includes(null)) return expectError(run, 'ERR_OUT_OF_RANGE', /window/);
  run();
  twins.forEach((twin, i) => {
    rows.forEach((r, j) => twin.forget((twin.rows[r] = NaiveLayer.newRow(results[i][j]))));
  });
  subject.forgetScheduled(start);
  if (subject.offset > 0) subject.expectView(1);
}
