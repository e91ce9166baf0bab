import { types } from 'node:util';
import { contextOf, type Device } from '../device/device';
import type { FloatType } from '../device/dtype';
import { checkOutput, flatDenseOf, type Operand, operandOf } from '../device/input';
import { owning, type OwnsTensors, Tensor } from '../device/tensor';
import { Transaction } from '../memory/transaction';
import { describeRecurrent, type RecurrentCacheOptions } from '../models/recurrent';
import { assertAppendable, FORWARD } from '../sequence/activity';
import { update } from '../sequence/update';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';
import type { AppendInput } from './append';
import { LayerCache, layerOf } from './layer-cache';

/** The states part of the way through an update. */
export interface Intermediate {
  /** How many of the update's tokens the states have seen. In a step, of each row's own tokens. */
  tokens: number;
  /** As for `update`. */
  states: readonly AppendInput[];
}

/** The options of `RecurrentCache.update`. */
export interface UpdateOptions {
  /**
   * States from within the update, in ascending order of `tokens`. One is kept if a scheduled
   * snapshot is due there, or if a step or a round may go back to it.
   */
  intermediates?: readonly Intermediate[] | undefined;
}

/** The options of `RecurrentCache.fetch`. */
export interface RecurrentFetchOptions {
  /** Tensors of exactly the result's shapes and types to fill, in place of new ones. */
  out?: { readonly states: readonly Tensor[] } | undefined;
}

/**
 * What a `RecurrentCache` fetches: copies that the caller owns. Disposing it disposes those that
 * the fetch made, and leaves those of `out`.
 */
export interface RecurrentStates extends OwnsTensors {
  /** `[batch, …shape]` for each shape. A row that has seen no token is zeros. */
  states: Tensor[];
}

/**
 * State of a fixed size, as in a convolution, a state-space model or a delta rule. A state sums up
 * all earlier tokens, so none can be taken out again. The cache goes back only to 0, or to where a
 * state was kept: the end of a snapshot or, within a step or a round, the end of an `update` or one
 * of its `intermediates`.
 *
 * @example
 * ```ts
 * using state = new RecurrentCache(device, { shapes: [[3, 256], [4, 16, 16]], dtype: ['f16', 'f32'] });
 * console.log(state.shapes.length, state.projectedBytes(1_000_000)); // 2 5632
 * ```
 */
export class RecurrentCache extends LayerCache {
  /** The shape of each of a row's states. */
  declare readonly shapes: readonly (readonly number[])[];
  /** How the states are stored: all, or each. */
  declare readonly dtype: FloatType | readonly FloatType[];

  /** Each option reads back as a property. */
  constructor(device: Device, options: RecurrentCacheOptions<ArrayLike<number>>) {
    contextOf(device);
    super(device, describeRecurrent(options));
  }

  /** Always `'recurrent'`. */
  get kind(): 'recurrent' {
    return 'recurrent';
  }

  /**
   * Replaces every row's states by those after `tokens` more tokens. `states` has an input of
   * `[batch, …shape]` for each shape. In a step or a padded prefill, give each row's state after
   * its own last token; a row with no token keeps the state that it has. In a step, `tokens` may be
   * left out.
   *
   * @example
   * ```ts
   * using state = new RecurrentCache(device, { shapes: [[16]] });
   * state.specRoundBegin();
   * state.update([ones(1, 16)], 3, { intermediates: [{ tokens: 1, states: [ones(1, 16)] }] });
   * state.specRoundRollback(1);
   * console.log(state.offset); // 1
   * ```
   */
  update(states: readonly AppendInput[], tokens?: number, options?: UpdateOptions): void {
    const total = this.#columnsOf(tokens);
    const { intermediates = [] } = check.options('options', options, ['intermediates']);
    const all = check.list('intermediates', intermediates, (name, entry) => {
      const given = check.options(name, entry, ['tokens', 'states']);
      const columns = check.integer(`${name}.tokens`, given.tokens, 1, total - 1);
      return { columns, operands: this.#operands(`${name}.states`, given.states) };
    });
    if (all.some((each, i) => i > 0 && each.columns <= all[i - 1].columns)) {
      throw expected(
        'intermediates',
        'ascending tokens',
        all.map((each) => each.columns),
      );
    }
    const operands = this.#operands('states', states);
    all.push({ columns: total, operands });
    const layer = layerOf(this);
    assertAppendable(layer.activity, 'update');
    const rows = layer.rows.length || operands[0].shape[0] || 1;
    update(
      layer,
      all.map((each) => ({
        columns: each.columns,
        tensors: each.operands.map((operand, i) =>
          flatDenseOf(operand, [rows, ...this.shapes[i]], rows),
        ),
      })),
    );
  }

  /**
   * Copies of the current states. It throws `ERR_STATE` if no row has seen a token.
   *
   * @example
   * ```ts
   * using state = new RecurrentCache(device, { shapes: [[16]] });
   * state.update([ones(1, 16)], 100);
   * using current = state.fetch();
   * console.log(current.states[0].shape); // [ 1, 16 ]
   * ```
   */
  fetch(options?: RecurrentFetchOptions): RecurrentStates {
    const { out } = check.options('options', options, ['out']);
    const given =
      out === undefined
        ? undefined
        : this.#perShape('out.states', check.options('out', out, ['states']).states);
    const layer = layerOf(this);
    const { context } = layer;
    const { shapes } = this;
    layer.assertCan('fetch', FORWARD);
    if (layer.offset === 0)
      throw new MetalKVError('ERR_STATE', 'The cache is empty: there is no state to fetch');
    const states: Tensor[] = [];
    const result = owning({ states }, given ? [] : states);
    Transaction.run((tx) => {
      tx.onAbort(() => result.dispose());
      layer.spec.planes.forEach((plane, i) => {
        const shape = [layer.rows.length, ...shapes[i]];
        const dtype = plane.dtype as FloatType;
        states.push(
          given
            ? checkOutput(context, `out.states[${i}]`, given[i], shape, [dtype])
            : Tensor.allocate(context, shape, dtype, tx),
        );
      });
      if (new Set(states).size < states.length) {
        throw expected('out.states', 'a separate tensor for each shape', given);
      }
      const tensors = states.map((state) =>
        flatDenseOf(operandOf(context, 'states', state), state.shape, layer.rows.length),
      );
      const rows = layer.rows.map((row, index) => ({
        row: index,
        column: 0,
        extents: row.extentsIn(row.length - 1, row.length),
      }));
      const leftPad = rows.map(({ extents }) => 1 - extents.length);
      tx.onCommit(() =>
        context.driver.fetch({ planes: layer.spec.planes, tensors, rows }, leftPad),
      );
    });
    return result;
  }

  /** In a step, `tokens` may be its total or the most that one row brings. */
  #columnsOf(tokens: unknown): number {
    const { activity } = layerOf(this);
    if (activity.kind !== 'step') return check.integer('tokens', tokens, 1);
    const { tokens: total, runs } = activity.layout;
    const longest = runs.reduce((most, { count }) => Math.max(most, count), 0);
    if (tokens === undefined || tokens === total || tokens === longest) return total;
    throw expected(
      'tokens',
      `${total}, the step's tokens, or nothing`,
      tokens,
      'ERR_SHAPE_MISMATCH',
    );
  }

  #perShape(name: string, list: unknown): unknown[] {
    const { length } = this.shapes;
    if (!Array.isArray(list)) throw expected(name, 'an array with an input for each shape', list);
    if (list.length === length) return Array.from<unknown>(list);
    throw expected(`the length of ${name}`, String(length), list.length, 'ERR_SHAPE_MISMATCH');
  }

  #operands(name: string, states: unknown): Operand[] {
    const { context, rows } = layerOf(this);
    return this.#perShape(name, states).map((data, i) => {
      const input = types.isFloat32Array(data)
        ? { data, shape: [rows.length || 1, ...this.shapes[i]] }
        : data;
      return operandOf(context, `${name}[${i}]`, input);
    });
  }
}
