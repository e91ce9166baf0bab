// Copies what a cache holds into tensors of the caller's.

import { FLOAT_TYPES, type FloatType, isQuantized, LAYOUTS, type Layout } from '../device/dtype';
import { checkOutput, denseOf, operandOf } from '../device/input';
import { owning, type OwnsTensors, Tensor } from '../device/tensor';
import { countPositions, type Range } from '../memory/page';
import type { Transaction } from '../memory/transaction';
import { FORWARD } from '../sequence/activity';
import type { Layer } from '../sequence/layer';
import type { Row } from '../sequence/row';
import { type Columns, columnsOf, type LayerCounters } from '../sequence/view';
import * as check from '../util/check';
import { expected } from '../util/errors';
import { DESCRIPTION, type LayerCache, layerOf } from './layer-cache';

/** The options of `fetch`. `Tensors` are those of its result. */
export interface FetchOptions<Tensors> {
  /**
   * Fetches all that the last so many tokens see. It matters only for a window or chunks. Default
   * 1.
   */
  queries?: number | undefined;
  /** Leaves out the positions before this one. */
  start?: number | undefined;
  /** The order of the result's axes. Default `'BTHD'`. */
  layout?: Layout | undefined;
  /** The type of the result. Default: the cache's own, or `'f32'` if that is quantized. */
  dtype?: FloatType | undefined;
  /** Tensors of exactly the result's shapes to fill, in place of new ones. */
  out?: { [Name in keyof Tensors]?: Tensors[Name] | undefined } | undefined;
}

/**
 * What `fetch` gives: tensors that the caller owns, and `leftPad`, the number of columns of zeros
 * that each row begins with. Disposing it disposes the tensors that the fetch made, and leaves
 * those of `out`.
 */
export type Fetched<Tensors> = Tensors &
  OwnsTensors & {
    /** How many columns of zeros each row begins with. */
    leftPad: number[];
  };

/** @internal */
export interface FetchRequest {
  queries: number | undefined;
  start: number;
  layout: Layout;
  dtype: FloatType | undefined;
  /** For each plane, what the caller gave to fill. */
  out: unknown[];
}

/** @internal */
export function checkFetch(cache: LayerCache, options: unknown): FetchRequest {
  const given = check.options('options', options, ['queries', 'start', 'layout', 'dtype', 'out']);
  const { queries, start = 0, layout = 'BTHD', dtype } = given;
  const { planes, absent = [] } = cache[DESCRIPTION].spec;
  const names = planes.map(({ name }) => name);
  // The result of an earlier fetch can be passed back as it is.
  const out = check.options('out', given.out, [...names, ...absent, 'leftPad']);
  const request = {
    queries: queries === undefined ? undefined : check.integer('queries', queries, 1),
    start: check.integer('start', start),
    layout: check.oneOf('layout', layout, LAYOUTS),
    dtype: dtype === undefined ? undefined : check.oneOf('dtype', dtype, FLOAT_TYPES),
    out: names.map((name) => out[name]),
  };
  layerOf(cache).assertCan('fetch', FORWARD);
  return request;
}

/**
 * @internal Rows to copy from, and the lengths that they will have when the transaction commits.
 */
export interface FetchSource {
  layer: Layer;
  rows: readonly Row[];
  counters: LayerCounters;
}

/**
 * @internal Plans the copy of the first source into new tensors. Any further source holds the
 * unquantized copies of `exactTokens`, which then overwrite the last columns.
 */
export function planFetch<Tensors>(
  [source, ...copies]: readonly FetchSource[],
  request: FetchRequest,
  tx: Transaction,
): Fetched<Tensors> {
  const { layer, rows, counters } = source;
  const { context } = layer;
  const { planes, hasHeads, absent = [] } = layer.spec;
  const { layout, out } = request;
  const columns = columnsOf(counters, request.queries, request.start);
  const made: Tensor[] = [];
  tx.onAbort(() => made.forEach((tensor) => tensor.dispose()));

  const tensors = planes.map(({ name, dtype, heads, dim }, i) => {
    const shape = [rows.length, columns.width, dim];
    if (hasHeads) shape.splice(layout === 'BHTD' ? 1 : 2, 0, heads);
    if (out[i] === undefined) {
      made.push(
        Tensor.allocate(context, shape, request.dtype ?? (isQuantized(dtype) ? 'f32' : dtype), tx),
      );
      return made[made.length - 1];
    }
    if (out.indexOf(out[i]) < i) throw expected('out', 'a separate tensor for each plane', name);
    const dtypes = request.dtype ? [request.dtype] : FLOAT_TYPES;
    return checkOutput(context, `out.${name}`, out[i], shape, dtypes);
  });
  tx.onCommit(() => copyOut(source, columns, tensors, layout));
  for (const copy of copies) {
    const exact = columnsOf(copy.counters, request.queries, request.start);
    const ranges = exact.ranges.map(([range], row) => overlapOf(range, columns.ranges[row].at(-1)));
    const leftPad = rows.map(() => 0);
    tx.onCommit(() => copyOut(copy, { ranges, width: columns.width, leftPad }, tensors, layout));
  }

  const result = Object.fromEntries<unknown>([
    ...planes.map(({ name }, i) => [name, tensors[i]] as const),
    ...absent.map((name) => [name, null] as const),
    ['leftPad', columns.leftPad],
  ]);
  return owning(result, made) as Fetched<Tensors>;
}

/** The shorter of two ranges that have the same end. */
function overlapOf(a: Range | undefined, b: Range | undefined): Range[] {
  return a && b ? [a.start > b.start ? a : b] : [];
}

/** Each row's ranges go to its last columns, and zeros to its first `leftPad`. */
function copyOut(
  { layer, rows }: FetchSource,
  { ranges, width, leftPad }: Columns,
  out: Tensor[],
  layout: Layout,
): void {
  if (width === 0) return;
  const { context } = layer;
  const { planes } = layer.spec;
  const tensors = planes.map(({ name, heads }, i) =>
    denseOf(operandOf(context, name, { data: out[i], layout }), { heads }),
  );
  const extents = rows.map((row, index) => ({
    row: index,
    column: width - countPositions(ranges[index]),
    extents: ranges[index].flatMap(({ start, end }) => row.extentsIn(start, end)),
  }));
  context.driver.fetch({ planes, tensors, rows: extents }, leftPad);
}
