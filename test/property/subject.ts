// A real cache beside its naive twin: how to append to both, and how to compare them.

import { stackOf } from '../../lib/caches/cache';
import { expectError } from '../support/errors';
import { chunks, range } from '../support/lists';
import { layersOf } from '../support/plans';
import { attendHead, attendToken, stored, turned } from '../support/reference';
import { exactInput, maxError, sizeOf, take } from '../support/values';
import { NaiveLayer } from './naive-layer';

/** `[batch, a, b, dim]` with its two middle axes swapped. */
function transpose(values, [, a, b, dim]) {
  return chunks(values, a * b * dim).flatMap((row) => {
    const vectors = chunks(row, dim);
    return range(0, b).flatMap((j) => range(0, a).flatMap((i) => vectors[i * b + j]));
  });
}

/** A RoPE that fits heads of `dim` values, or null if none does. */
export function drawRope(dice, dim, frequency) {
  if (dim < 2) return null;
  const pairs = dice.int(1, Math.floor(dim / 2));
  const frequencies = range(0, pairs).map(frequency);
  return { frequencies, interleaved: dice.chance(0.5), offset: dice.int(0, dim - 2 * pairs) };
}

/** What a layer holds of a vector for each plane. `exact` is the token as its copy has it. */
export function tokenOf({ planes, options }, vectors) {
  const token = planes.map(({ dtype }, p) => stored(vectors[p], dtype, options));
  return Object.assign(token, { exact: vectors });
}

/** Where a row's exact copies begin. test/positions pins that; here they only have to be right. */
export const copiesFrom = (layer, row) => stackOf(layer).layers[1]?.rows[row].floor ?? Infinity;

/** What the query at `position` attends of `seen`, a list of `[position, token]`. */
export function sightOf(twin, from, position, seen) {
  const exactFrom = Math.max(from, position - twin.exactTokens + 1);
  const positions = seen.map(([at]) => at);
  const tokens = seen.map(([at, token]) => (at >= exactFrom ? token.exact : token));
  return { position, positions, tokens };
}

export class Subject {
  inRound = false;
  /** `{ start, offsets, captures }` while snapshots are scheduled. */
  schedule = null;

  constructor(cache, twins, dice) {
    Object.assign(this, { cache, twins, dice });
  }

  get lengths() {
    return this.twins[0].rows.map((row) => row.tokens.length);
  }

  get offset() {
    return Math.max(0, ...this.lengths);
  }

  /** Tokens that were undone or moved leave no scheduled snapshot. */
  forgetScheduled(after = this.offset) {
    this.schedule?.offsets.forEach((offset, i) => {
      if (offset > after) this.schedule.captures[i] = [];
    });
  }

  setBatch(size) {
    for (const twin of this.twins) twin.rows = range(0, size).map(() => NaiveLayer.newRow());
  }

  /** The same values in one of the forms that a cache takes. */
  disguise(input, stack) {
    const { dice, cache } = this;
    let { data, shape } = input;
    const layout = shape.length === 4 && dice.chance(0.3) ? 'BHTD' : 'BTHD';
    if (layout === 'BHTD') {
      data = Float32Array.from(transpose(data, shape));
      shape = [shape[0], shape[2], shape[1], shape[3]];
    }
    if (dice.chance(0.5)) return { data, shape, layout };
    stack.push(cache.device.tensor(data, shape, dice.pick(['f32', 'f16', 'bf16'])));
    return { data: stack.at(-1), layout };
  }

  /** Random inputs for a layer; their vectors, by plane; and each token as the layer will store it. */
  draw({ kind }, rows, columns) {
    const { planes } = kind;
    const inputs = planes.map(({ shape }) => exactInput([rows, columns, ...shape], this.dice.next));
    const vectors = inputs.map(({ data }, p) => chunks(data, sizeOf(planes[p].shape)));
    const tokenAt = (row, column) =>
      tokenOf(
        kind,
        vectors.map((list) => list[row * columns + column]),
      );
    return { inputs, vectors, tokenAt };
  }

  /** Appends `columns`, of which row r takes `real[r]`, as `[first, end)`. */
  append(columns, real = this.lengths.map(() => [0, columns])) {
    const withIntermediates = this.dice.chance(0.6);
    layersOf(this.cache).forEach((layer, index) => {
      const twin = this.twins[index];
      const { planes } = twin.kind;
      const { inputs, vectors, tokenAt } = this.draw(twin, real.length, columns);

      const tensors = [];
      if (twin.recurrent) {
        // The last state of a row is the one after its own last token.
        const statesAt = (columnOf) =>
          planes.map(({ shape }, p) => ({
            data: real.flatMap((_, row) => vectors[p][row * columns + columnOf(row)]),
            shape: [real.length, ...shape],
          }));
        const intermediates = range(0, withIntermediates ? columns - 1 : 0).map((column) => ({
          tokens: column + 1,
          states: statesAt(() => column),
        }));
        layer.update(
          statesAt((row) => Math.max(0, real[row][1] - 1)),
          columns,
          { intermediates },
        );
      } else {
        layer.append(...inputs.map((input) => this.disguise(input, tensors)));
      }
      for (const tensor of tensors) tensor.dispose();

      twin.rows.forEach((row, r) => {
        const [first, end] = real[r];
        const known = (column) => !twin.recurrent || withIntermediates || column === end - 1;
        const tokens = range(0, end - first).map((i) =>
          known(first + i) ? tokenAt(r, first + i) : undefined,
        );
        this.captureScheduled(index, row.tokens, tokens);
        twin.append(row, tokens, this.inRound);
      });
    });
  }

  captureScheduled(index, before, added) {
    const { start, offsets = [], captures } = this.schedule ?? {};
    offsets.forEach((offset, i) => {
      const from = i > 0 ? offsets[i - 1] : start;
      if (offset <= Math.max(from, before.length) || offset > before.length + added.length) return;
      captures[i][index] ??= this.twins[index].capture([...before, ...added], from, offset);
    });
  }

  expectCounters() {
    const { cache, lengths, offset } = this;
    const leftPad = lengths.map((length) => offset - length);
    expect([cache.rowOffsets, cache.leftPad, cache.offset]).toEqual([lengths, leftPad, offset]);
  }

  /** Compares all that the last `queries` columns see. Row r has `real[r]` of them. */
  expectView(queries, real = this.lengths.map((n) => [Math.max(0, queries - n), queries])) {
    layersOf(this.cache).forEach((layer, index) => {
      const twin = this.twins[index];
      if (twin.recurrent) return this.expectStates(layer, twin);
      const positions = twin.rows.map(({ tokens: { length } }, r) =>
        twin.seenBy(length - Math.max(1, real[r][1] - real[r][0]), length - 1),
      );
      const rows = twin.rows.map((row, r) => twin.read(row, positions[r]));
      if (rows.includes(null))
        return expectError(() => layer.fetch({ queries }), 'ERR_OUT_OF_RANGE');
      const sightAt = (r, position, sees = () => true) => {
        const held = positions[r].map((at, i) => [at, rows[r][i]]);
        return sightOf(twin, copiesFrom(layer, r), position, held.filter(sees));
      };
      const fetched = twin.rows.map(
        ({ tokens }, r) => sightAt(r, tokens.length - Math.max(1, real[r][1] - real[r][0])).tokens,
      );
      this.expectFetch(layer, twin, fetched, queries);

      // For each row and query, what it sees; null for padding.
      const sights = twin.rows.map(({ tokens: { length } }, r) =>
        range(0, queries).map((query) => {
          if (query < real[r][0] || query >= real[r][1]) return null;
          const position = length - (real[r][1] - query);
          const seen = new Set(twin.seenBy(position, position));
          return sightAt(r, position, ([at]) => seen.has(at));
        }),
      );
      const flags = sights.map((row, r) =>
        row.map((sight) => sight && positions[r].map((at) => sight.positions.includes(at))),
      );
      this.expectMask(layer, flags, queries);
      if (twin.kind.name !== 'hidden') this.expectAttention(layer, twin, sights);
    });
  }

  expectStates(layer, { rows, kind }) {
    using fetched = layer.fetch();
    expect(fetched.states.map(take)).toEqual(
      kind.planes.map(({ shape }, p) =>
        rows.flatMap(({ tokens }) => tokens.at(-1)?.[p] ?? new Array(sizeOf(shape)).fill(0)),
      ),
    );
  }

  expectFetch(layer, { kind }, rows, queries) {
    const layout = this.dice.pick(['BTHD', 'BHTD']);
    const width = Math.max(...rows.map((row) => row.length));
    using fetched = layer.fetch({ queries, layout });
    expect(fetched.leftPad).toEqual(rows.map((row) => width - row.length));
    kind.planes.forEach(({ name, shape }, p) => {
      const padding = (row) => new Array((width - row.length) * sizeOf(shape)).fill(0);
      const values = rows.flatMap((row) => [...padding(row), ...row.flatMap((token) => token[p])]);
      const headMajor = layout === 'BHTD' && shape.length === 2;
      const expected = headMajor ? transpose(values, [rows.length, width, ...shape]) : values;
      const error = maxError(take(fetched[name]), expected);
      expect(error).toBeLessThan(kind.options.rotate ? 1e-6 : 1e-12);
    });
  }

  expectMask(layer, seen, queries) {
    const { data, shape } = layer.makeMask(queries);
    const lines = chunks(data, shape[2]);
    const wanted = seen.flat().map((flags) => flags?.map(Number).join('').padStart(shape[2], '0'));
    // A padding query sees one column, whichever it is.
    const actual = lines.map((line, i) => (wanted[i] ? line : line.filter(Boolean)).join(''));
    expect(actual).toEqual(wanted.map((line) => line ?? '1'));
  }

  /** Attends random queries. `seen` has the sight of each, by row; null for padding. */
  expectAttention(layer, twin, seen) {
    const { name, options } = twin.kind;
    const { dice } = this;
    const heads = (options.kvHeads ?? 1) * dice.int(1, 3);
    const dims = name === 'kv' ? [options.headDim] : [options.kvLoraRank, options.ropeHeadDim];
    const inputs = dims.map((dim) =>
      exactInput([seen.length, seen[0].length, heads, dim], dice.next),
    );
    const queries = inputs.map(({ data }, i) => chunks(data, heads * dims[i]));
    const extras = name === 'kv' ? this.drawExtras(heads, options) : { scale: 0.4 };
    const expected = seen.flatMap((row, r) =>
      row.flatMap((sight, query) => {
        if (!sight) return new Array(heads * (options.valueDim ?? options.kvLoraRank)).fill(0);
        const [first, second] = [0, 1].map((p) => sight.tokens.map((token) => token[p]));
        const [own, rope] = queries.map((list) => list[r * row.length + query]);
        if (name === 'kv') {
          const { position, positions } = sight;
          const distances = positions.map((at) => at - position);
          const gap = positions[twin.sinks] - twin.sinks || 0;
          const keys = first.map((key, i) =>
            extras.rope && i < twin.sinks ? turned(key, dims[0], extras.rope, gap) : key,
          );
          return attendToken(own, keys, second, { ...options, ...extras, distances });
        }
        const keys = first.map((latent, i) => [...latent, ...second[i]]);
        return chunks(own, dims[0]).flatMap((head, h) =>
          attendHead([...head, ...chunks(rope, dims[1])[h]], keys, first, { scale: 0.4 }),
        );
      }),
    );
    const tensors = [];
    const given = inputs.map((input) => this.disguise(input, tensors));
    const out = layer.attend(...given, extras);
    for (const tensor of tensors) tensor.dispose();
    expect(maxError(take(out), expected)).toBeLessThan(1e-4);
  }

  drawExtras(heads, { headDim }) {
    const { dice } = this;
    return {
      alibiSlopes: dice.chance(0.2) ? range(0, heads).map((h) => 2 ** -(h + 1)) : undefined,
      rope: dice.chance(0.5) ? drawRope(dice, headDim, () => dice.next()) : null,
    };
  }
}
