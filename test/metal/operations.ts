// Builds attention and top-k as packets for the addon, and works out their answers in float64.
// Unlike a cache, it can put any run at any place, with its pages in any number of buffers.

import { contextOf } from '../../lib/device/device';
import { chunks } from '../support/lists';
import { attendHead, dot } from '../support/reference';

const TYPES = { f32: 0, f16: 1, bf16: 2, i32: 3, q8: 4, q4: 5 };
const BITS = { f32: 32, f16: 16, bf16: 16, i32: 32, q8: 8, q4: 4 };
const OPS = { write: 0, fetch: 1, copy: 2, attend: 3, topK: 4 };
const HOST = -1;

const formatOf = ({ dtype, scaleDtype = 'f16', groupSize = 32, heads, dim, rotated = false }) => [
  ...[TYPES[dtype], TYPES[scaleDtype], groupSize, heads, dim, Number(rotated)],
];

function tokenBytes({ dtype, scaleDtype = 'f16', groupSize = 32, heads, dim }) {
  const groups = dtype.startsWith('q') ? (heads * dim) / groupSize : 0;
  return (heads * dim * BITS[dtype] + groups * 2 * BITS[scaleDtype]) / 8;
}

/** Buffers of a device, outside its pool, and the packets that use them. */
export class Rig {
  addon;
  handle;
  buffers = [];

  /** With `commandBufferWork`, it opens a device of its own beside the one given. */
  constructor(
    device,
    readonly commandBufferWork?: number,
  ) {
    ({ addon: this.addon, handle: this.handle } = contextOf(device).driver);
    if (commandBufferWork)
      this.handle = this.addon.open('metal', 1, 2 ** 22, 2 ** 20, commandBufferWork);
  }

  [Symbol.dispose]() {
    for (const buffer of this.buffers) this.addon.release(this.handle, buffer);
    if (this.commandBufferWork) this.addon.close(this.handle);
  }

  allocate(bytes) {
    this.buffers.push(this.addon.allocate(this.handle, 16384 * Math.ceil((bytes + 1) / 16384)));
    return this.buffers.at(-1);
  }

  send(entry, fields, ...arrays) {
    const packet = Float64Array.from(fields.flat(Infinity));
    this.addon[entry](this.handle, packet, packet.length, ...arrays);
  }

  /** A tensor of `[rows, columns, heads, dim]`. Without values, it is filled with sevens. */
  tensor(dtype, shape, values?) {
    const count = shape.reduce((a, b) => a * b);
    const bytes = (count * BITS[dtype]) / 8;
    const buffer = this.allocate(bytes);
    const [Host, hostType] = dtype === 'i32' ? [Int32Array, 'i32'] : [Float32Array, 'f32'];
    const transfer = (entry, host) => {
      this.send(entry, [1, TYPES[dtype], TYPES[hostType], 1, bytes, buffer, 0], host);
      return Array.from<number>(host);
    };
    transfer('upload', values ? new Host(values) : new Host(count).fill(7));
    return {
      fields: [TYPES[dtype], 0, shape, buffer, 0],
      read: () => transfer('download', new Host(count)),
    };
  }

  hostTensor(shape, values) {
    const array = Float32Array.from(values);
    return { fields: [TYPES.f32, 0, shape, HOST], array, read: () => Array.from(array) };
  }

  /**
   * Stores tokens from position 0 in pages that go round `buffers` buffers. `values` has a flat list
   * for each plane. Gives the pages, and for each plane the tokens as they are stored.
   */
  store(planes, values, { pageTokens = 16, buffers = 1 } = {}) {
    const count = values[0].length / (planes[0].heads * planes[0].dim);
    if (count === 0) return { pages: [], tokens: planes.map(() => []) };
    const sizes = planes.map((plane) => 16 * Math.ceil((pageTokens * tokenBytes(plane)) / 16));
    const pageBytes = sizes.reduce((a, b) => a + b);
    const pageCount = Math.ceil(count / pageTokens);
    const homes = Array.from({ length: Math.min(buffers, pageCount) }, () =>
      this.allocate(pageBytes * Math.ceil(pageCount / buffers)),
    );
    const pages = Array.from({ length: pageCount }, (_, i) => ({
      position: i * pageTokens,
      count: Math.min(pageTokens, count - i * pageTokens),
      address: [
        homes[i % buffers],
        sizes.map((_, plane) => pageBytes * Math.floor(i / buffers) + (plane ? sizes[0] : 0)),
      ],
    }));
    const segments = [pageCount, pages.map((p) => [p.count, 0, p.position, p.position, p.address])];
    const shapes = planes.map(({ heads, dim }) => [1, count, heads, dim]);
    const move = (tensors) => [
      planes.length,
      planes.map((p, i) => [formatOf(p), tensors[i].fields]),
    ];

    const hosts = shapes.map((shape, i) => this.hostTensor(shape, values[i]));
    this.send('run', [OPS.write, 0, move(hosts), segments], ...hosts.map(({ array }) => array));
    const fetched = shapes.map((shape) => this.tensor('f32', shape));
    this.send('run', [OPS.fetch, move(fetched), segments, 1, 0]);
    const tokens = planes.map(({ heads, dim }, i) => chunks(fetched[i].read(), heads * dim));
    return { pages, tokens };
  }

  copy(source, target, bytes) {
    this.send('run', [OPS.copy, 1, bytes, source.fields.slice(3), target.fields.slice(3)]);
  }

  /** With `op.exact`, each run has an `exact` of its own: pages, tokens and a position `from`. */
  attend(op) {
    const { planes, queries, out, runs, rope, exact } = op;
    const { scale, softcap = 0, window = 0, sinks = 0, stride = 1 } = op;
    const optional = (tensor) => (tensor ? [1, tensor.fields] : 0);
    const copies = runs.map((run) => run.exact);
    this.send('run', [
      [OPS.attend, queries.length - 1, planes.map(formatOf), queries.map(({ fields }) => fields)],
      [out.fields, scale, softcap, window, sinks, stride],
      [optional(op.sinkLogits), optional(op.slopes)],
      rope ? [1, +rope.interleaved, rope.offset, rope.frequencies.length, rope.frequencies] : 0,
      optional(op.indices),
      viewOf(runs),
      exact
        ? [
            exact.tokens,
            exact.planes.map(formatOf),
            copies.map(({ from }) => from),
            segmentsOf(copies),
          ]
        : 0,
    ]);
  }

  topK({ keys, queries, weights, out, runs }) {
    const tensors = [queries, weights, out].map(({ fields }) => fields);
    this.send('run', [OPS.topK, formatOf(keys), tensors, viewOf(runs)]);
  }
}

function segmentsOf(runs) {
  const segments = runs.flatMap(({ pages }, index) =>
    pages.map(({ count, position, address }) => [count, index, position, 0, address]),
  );
  return [segments.length, segments];
}

function viewOf(runs) {
  const fields = runs.map(({ row, column, count, position, parents = [], spans = [] }) => [
    [row, column, count, position],
    [parents.length, parents, spans.length, spans],
  ]);
  return [runs.length, fields, segmentsOf(runs)];
}

/**
 * The tokens that a run's query sees. Each has its stored and its logical position, and how far it
 * is `ahead` of the query. A sink also has the `gap` between the sinks and the window.
 */
export function seenBy({ position, parents, spans = [] }, query, options = {}) {
  const { window = 0, sinks = 0, stride = 1 } = options;
  const path = [];
  for (let at = query; at >= 0; at = parents ? parents[at] : at - 1) path.unshift(position + at);
  const history = [...Array(position).keys(), ...path];
  const own = history.length - 1;
  const [start, end] = spans.find(([start, end]) => start <= query && query < end) ?? [Infinity, 0];
  for (let later = query + 1; later < end; later++) history.push(position + later);
  const windowStart = window ? stride * Math.ceil((own + 1 - window) / stride) : 0;
  const oldest = Math.min(windowStart, position + start);
  const gap = Math.max(0, oldest - sinks);
  return history
    .map((stored, logical) => ({
      stored,
      logical,
      ahead: logical - own,
      gap: logical < sinks ? gap : 0,
    }))
    .filter(({ logical }) => logical >= oldest || logical < sinks);
}

/** A key as RoPE would have made it so many positions later. */
export function turned(key, { frequencies, interleaved, offset }, positions) {
  const result = [...key];
  frequencies.forEach((frequency, i) => {
    const a = offset + (interleaved ? 2 * i : i);
    const b = a + (interleaved ? 1 : frequencies.length);
    const [cos, sin] = [Math.cos(positions * frequency), Math.sin(positions * frequency)];
    [result[a], result[b]] = [key[a] * cos - key[b] * sin, key[a] * sin + key[b] * cos];
  });
  return result;
}

/** Calls `answer(run, query, cell)` for each cell that a run covers. Other cells get `padding`. */
function forEachCell(runs, cells, columns, padding, answer) {
  const results = Array(cells).fill(padding);
  for (const run of runs) {
    for (let query = 0; query < run.count; query++) {
      const cell = run.row * columns + run.column + query;
      results[cell] = answer(run, query, cell);
    }
  }
  return results.flat();
}

export function expectedAttention(op, [rows, columns, heads, dim]) {
  const { planes, runs } = op;
  const latent = op.queries.length === 2;
  const queries = op.queries.map((tensor, i) => chunks(tensor.read(), planes[i].dim));
  const [sinkLogits, slopes] = [op.sinkLogits?.read(), op.slopes?.read()];
  const lists = op.indices && chunks(op.indices.read(), op.indices.fields[2][3]);
  const zeros = Array(heads * dim).fill(0);
  return forEachCell(runs, rows * columns, columns, zeros, (run, query, cell) => {
    const all = seenBy(run, query, op);
    const seen = lists ? lists[cell].flatMap((at) => all.filter((t) => t.logical === at)) : all;
    if (seen.length === 0) return zeros;
    const sourceOf = ({ logical, ahead }) =>
      op.exact && logical >= run.exact.from && ahead > -op.exact.tokens ? run.exact : run;
    return Array.from({ length: heads }, (_, head) => {
      const kvHead = Math.floor(head / (heads / planes[0].heads));
      const [first, second] = planes.map(({ dim }, plane) =>
        seen.map((token) =>
          sourceOf(token).tokens[plane][token.stored].slice(kvHead * dim, (kvHead + 1) * dim),
        ),
      );
      let keys = latent ? first.map((key, t) => [...key, ...second[t]]) : first;
      if (op.rope) keys = keys.map((key, t) => turned(key, op.rope, seen[t].gap));
      const vector = queries.flatMap((part) => part[cell * heads + head]);
      const logits = keys.map((key, t) => {
        const logit = dot(vector, key) * op.scale;
        const capped = op.softcap ? op.softcap * Math.tanh(logit / op.softcap) : logit;
        return [capped + (slopes?.[head] ?? 0) * seen[t].ahead];
      });
      const options = { scale: 1, sinkLogit: sinkLogits?.[head] };
      return attendHead([1], logits, latent ? first : second, options);
    }).flat();
  });
}

export function expectedTopK({ keys, queries, weights, runs }, [rows, columns, heads, k]) {
  const [vectors, factors] = [chunks(queries.read(), keys.dim), weights.read()];
  return forEachCell(runs, rows * columns, columns, Array(k).fill(-1), (run, query, cell) => {
    const scoreOf = (key) =>
      vectors
        .slice(cell * heads, (cell + 1) * heads)
        .reduce((sum, q, h) => sum + factors[cell * heads + h] * Math.max(0, dot(q, key)), 0);
    const best = seenBy(run, query)
      .map(({ stored, logical }) => ({ logical, score: scoreOf(run.tokens[0][stored]) }))
      .sort((a, b) => b.score - a.score || a.logical - b.logical);
    return Array.from({ length: k }, (_, i) => best[i]?.logical ?? -1);
  });
}
