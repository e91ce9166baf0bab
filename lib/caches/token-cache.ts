import * as check from '../util/check';
import { FLOAT_TYPES, type FloatType, isQuantized, LAYOUTS, type Layout } from '../device/dtype';
import { checkOutput, denseOf, type Input, operandOf, tokensOf } from '../device/input';
import type { Dense } from '../device/packet';
import { owning, type OwnsTensors, Tensor } from '../device/tensor';
import { expected } from '../util/errors';
import { type Columns, columnsOf, type LayerCounters, type Mask, maskOf } from '../sequence/view';
import { floorAfter, planAppend, spanOf } from '../sequence/write';
import type { Row } from '../sequence/row';
import { Transaction } from '../memory/transaction';
import { MID_STEP } from './cache';
import { LayerCache } from './layer-cache';

/** What an append takes. A bare `Float32Array` holds as many tokens as its length says. */
export type AppendInput = Input | Float32Array;

/** The options of `fetch`. `Tensors` are those of its result. */
export interface FetchOptions<Tensors> {
  /** Gives all that the last `queries` columns see. Default: what the last one sees. */
  queries?: number;
  /** Leaves out the positions before this one. */
  start?: number;
  /** Default `'BTHD'`. */
  layout?: Layout;
  /** Default: the cache's own, or `'f32'` for quantized values. */
  dtype?: FloatType;
  /** Tensors of exactly the result's shapes to fill, in place of new ones. */
  out?: Partial<Tensors>;
}

/** The caller's own copies. Disposing the result disposes the tensors that the fetch made. */
export type Fetched<Tensors> = Tensors &
  OwnsTensors & {
    /** How many columns of zeros each row begins with. */
    leftPad: number[];
  };

/** The options of `makeMask`. */
export interface MaskOptions {
  /** A window to apply on top of the cache's own. */
  window?: number;
}

/** A cache with a value for each token, in one or more planes. */
export abstract class TokenCache<Tensors> extends LayerCache {
  /** @internal Whether its tensors have an axis of heads. */
  protected readonly hasHeads: boolean = false;
  /** @internal Planes that this cache lacks, which a fetch gives as `null`. */
  protected readonly absent: readonly string[] = [];

  /**
   * Copies of what it holds, as `[batch, width, …]` in time order, padded with zeros on the left.
   * Throws `ERR_STATE` if it holds nothing.
   */
  fetch(options?: FetchOptions<Tensors>): Fetched<Tensors> {
    const request = this.#request(options);
    return Transaction.run((tx) => this.#planFetch(this.layer.rows, this.layer, request, tx));
  }

  /** Like `fetch`, for one row and without padding. */
  fetchRow(row: number, options?: FetchOptions<Tensors>): Fetched<Tensors> {
    const request = this.#request(options);
    const { spec, activity, rows } = this.layer;
    const only = [rows[check.index('row', row, rows.length)]];
    return Transaction.run((tx) =>
      this.#planFetch(only, { spec, activity, rows: only }, request, tx),
    );
  }

  /**
   * Which columns of `fetch({ queries })` each of the last `queries` columns sees. Ask after the
   * append. A padding query sees one column, so that a softmax over it stays finite.
   */
  makeMask(queries: number, options?: MaskOptions): Mask {
    check.integer('queries', queries, 1);
    const { window } = check.options('options', options, ['window']);
    const limit = window === undefined ? Infinity : check.integer('window', window, 1);
    this.assertCan('make a mask', MID_STEP);
    return maskOf(this.layer, queries, Math.min(limit, this.layer.spec.window));
  }

  /** @internal An input for each plane, checked against it and against `batchSize` unless that is 0. */
  protected tensorsOf(inputs: readonly unknown[], batchSize: number): Dense[] {
    const { planes } = this.layer.spec;
    const operands = planes.map((plane, i) =>
      tokensOf(this.context, inputs[i], plane, batchSize || 1),
    );
    let rows = batchSize || undefined;
    let columns: number | undefined;
    return planes.map(({ heads, dim }, i) => {
      const dense = denseOf(operands[i], { rows, columns, heads, dim });
      ({ rows, columns } = dense);
      return dense;
    });
  }

  /** @internal */
  protected appendPlanes(inputs: readonly unknown[]): void {
    const { layer } = this;
    const tensors = this.#appendable(inputs);
    Transaction.run((tx) => planAppend(layer, layer.planRows(tensors[0].rows, tx), tensors, tx));
  }

  /** @internal The fetch is planned against a forecast, so that its failure undoes the append. */
  protected appendAndFetchPlanes(inputs: readonly unknown[], options: unknown): Fetched<Tensors> {
    const { layer } = this;
    const request = this.#request(options);
    const tensors = this.#appendable(inputs);
    const { columns } = tensors[0];
    return Transaction.run((tx) => {
      const rows = layer.planRows(tensors[0].rows, tx);
      planAppend(layer, rows, tensors, tx);
      const queries = request.queries ?? (columns || undefined);
      return this.#planFetch(rows, this.#forecast(rows, columns), { ...request, queries }, tx);
    });
  }

  #appendable(inputs: readonly unknown[]): Dense[] {
    this.assertLive();
    const { rows } = this.layer;
    const tensors = this.tensorsOf(inputs, rows.length);
    this.assertCan('append', MID_STEP);
    return tensors;
  }

  #forecast(rows: readonly Row[], columns: number): LayerCounters {
    const { layer } = this;
    const { spec, activity } = layer;
    return {
      spec,
      activity:
        activity.kind === 'prefill'
          ? { ...activity, columns: activity.columns + columns }
          : activity,
      rows: rows.map((row, index) => {
        const span = spanOf(layer, row, index, columns);
        if (span.start === span.end) return row;
        return {
          length: span.end,
          floor: floorAfter(layer, span),
          prefillColumns: row.prefillColumns,
        };
      }),
    };
  }

  #request(options: unknown): FetchRequest {
    const given = check.options('options', options, ['queries', 'start', 'layout', 'dtype', 'out']);
    const { queries, start = 0, layout = 'BTHD', dtype } = given;
    const names = this.layer.spec.planes.map(({ name }) => name);
    // The result of an earlier fetch can be passed back as it is.
    const out = check.options('out', given.out, [...names, ...this.absent, 'leftPad']);
    const request = {
      queries: queries === undefined ? undefined : check.integer('queries', queries, 1),
      start: check.integer('start', start),
      layout: check.oneOf('layout', layout, LAYOUTS),
      dtype: dtype === undefined ? undefined : check.oneOf('dtype', dtype, FLOAT_TYPES),
      out: names.map((name) => out[name]),
    };
    this.assertCan('fetch', MID_STEP);
    return request;
  }

  #planFetch(
    rows: readonly Row[],
    counters: LayerCounters,
    request: FetchRequest,
    tx: Transaction,
  ): Fetched<Tensors> {
    const { context } = this;
    const { planes } = this.layer.spec;
    const { layout, out } = request;
    const columns = columnsOf(counters, request.queries, request.start);
    const made: Tensor[] = [];
    tx.onAbort(() => made.forEach((tensor) => tensor.dispose()));

    const tensors = planes.map(({ name, dtype, heads, dim }, i) => {
      const shape = [rows.length, columns.width, dim];
      if (this.hasHeads) shape.splice(layout === 'BHTD' ? 1 : 2, 0, heads);
      if (out[i] === undefined) {
        made.push(
          Tensor.allocate(context, shape, request.dtype ?? (isQuantized(dtype) ? 'f32' : dtype)),
        );
        return made[made.length - 1];
      }
      if (out.indexOf(out[i]) < i) throw expected('out', 'a separate tensor for each plane', name);
      const dtypes = request.dtype ? [request.dtype] : FLOAT_TYPES;
      return checkOutput(context, `out.${name}`, out[i], shape, dtypes);
    });
    if (columns.width > 0) tx.onCommit(() => this.#copyOut(rows, columns, tensors, layout));

    const result = Object.fromEntries<unknown>([
      ...planes.map(({ name }, i) => [name, tensors[i]] as const),
      ...this.absent.map((name) => [name, null] as const),
      ['leftPad', columns.leftPad],
    ]);
    return owning(result, made) as Fetched<Tensors>;
  }

  #copyOut(
    rows: readonly Row[],
    { ranges, leftPad }: Columns,
    out: Tensor[],
    layout: Layout,
  ): void {
    const { planes } = this.layer.spec;
    const tensors = planes.map(({ name, heads }, i) =>
      denseOf(operandOf(this.context, name, { data: out[i], layout }), { heads }),
    );
    const extents = rows.map((row, index) => ({
      row: index,
      column: leftPad[index],
      extents: ranges[index].flatMap(({ start, end }) => row.extentsIn(start, end)),
    }));
    this.context.driver.fetch({ planes, tensors, rows: extents }, leftPad);
  }
}

interface FetchRequest {
  queries: number | undefined;
  start: number;
  layout: Layout;
  dtype: FloatType | undefined;
  /** For each plane, what the caller gave to fill. */
  out: unknown[];
}
