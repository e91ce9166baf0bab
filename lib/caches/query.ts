// What the operations that take queries have in common.

import { types } from 'node:util';
import type { Context } from '../device/context';
import type { View } from '../device/driver';
import {
  bytesOf,
  FLOAT_TYPES,
  type FloatType,
  MAX_HEAD_DIM,
  MAX_WIDTH,
  type TensorType,
} from '../device/dtype';
import { checkOutput, type Operand, operandOf, type Sizes, tokensOf } from '../device/input';
import type { Dense } from '../device/packet';
import { BLOCK, Tensor } from '../device/tensor';
import type { Block } from '../memory/slab';
import { Transaction } from '../memory/transaction';
import { FORWARD } from '../sequence/activity';
import type { Layer } from '../sequence/layer';
import { viewOf } from '../sequence/view';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';
import { roundUp } from '../util/numbers';

export interface Query {
  /** The first is the queries, whose rows and columns the result shares. */
  inputs: readonly (Dense | undefined)[];
  /** The result's last axes, its dtype, and the caller's tensor for it. Positions have no heads. */
  heads: number;
  dim: number;
  dtype: TensorType;
  out: unknown;
  /** Encodes the operation, with inputs that the device can take. */
  run(inputs: readonly (Dense | undefined)[], out: Dense, view: View): void;
}

/** The sizes that queries with heads of `dim` must have. */
export function sizesOfQueries(layer: Layer, dim: number): Sizes {
  layer.assertCan('attend', FORWARD);
  const { activity } = layer;
  const inStep = activity.kind === 'step';
  const rows = inStep ? 1 : layer.rows.length;
  if (rows === 0) throw new MetalKVError('ERR_STATE', 'The cache is empty: append first');
  return { rows, columns: inStep ? activity.layout.tokens : undefined, heads: undefined, dim };
}

/** Queries whose heads have `dim` values. In a step a bare array will do: its tokens are known. */
export function queriesOf(layer: Layer, name: string, input: unknown, dim: number): Operand {
  const { activity, context } = layer;
  if (activity.kind !== 'step' || !types.isFloat32Array(input)) {
    return operandOf(context, name, input);
  }
  const { tokens } = activity.layout;
  // No tokens say nothing of their heads.
  const isEmpty = tokens === 0 && input.length === 0;
  const heads = isEmpty ? layer.spec.planes[0].heads : input.length / (tokens * dim);
  if (heads >= 1 && Number.isInteger(heads))
    return tokensOf(context, input, { name, heads, dim }, 1);
  const what = `a multiple of ${tokens * dim} (${tokens} tokens with heads of ${dim})`;
  throw expected(`the length of ${name}`, what, input.length, 'ERR_SHAPE_MISMATCH');
}

/** The `dtype` option of `attend`. */
export function checkResultType(dtype: unknown): FloatType {
  return dtype === undefined ? 'f32' : check.oneOf('dtype', dtype, FLOAT_TYPES);
}

export function runQuery(layer: Layer, query: Query): Tensor {
  const { context, spec } = layer;
  const { rows, columns } = query.inputs[0] as Dense;
  for (const { name, dim } of spec.planes) {
    if (dim <= MAX_HEAD_DIM) continue;
    throw expected(`the head size of ${name}`, `at most ${MAX_HEAD_DIM}`, dim, 'ERR_UNSUPPORTED');
  }
  if (query.heads * query.dim > MAX_WIDTH) {
    throw expected(
      'the result',
      'at most 2^28 values a query',
      [query.heads, query.dim],
      'ERR_OUT_OF_RANGE',
    );
  }
  if (columns === 0 && layer.activity.kind !== 'step')
    throw expected('the number of queries', 'at least 1', 0, 'ERR_SHAPE_MISMATCH');
  const view = viewOf(layer, columns);
  const { heads, dim, dtype } = query;
  const shape = dtype === 'i32' ? [rows, columns, dim] : [rows, columns, heads, dim];
  const given =
    query.out === undefined ? undefined : checkOutput(context, 'out', query.out, shape, [dtype]);
  if (given && query.inputs.some((input) => input?.source === given[BLOCK])) {
    throw new MetalKVError('ERR_INVALID_ARGUMENT', 'The tensor given as out is also an input');
  }

  if (columns === 0) return given ?? Tensor.allocate(context, shape, dtype);

  context.pool.keepWorkingSet();
  let out = given;
  const uploads: Block[] = [];
  try {
    let { inputs } = query;
    if (!fitsStaging(context, inputs)) {
      Transaction.run((tx) => {
        out ??= Tensor.allocate(context, shape, dtype, tx);
        inputs = inputs.map((input) => input && planUpload(context, input, uploads, tx));
      });
    }
    out ??= Tensor.allocate(context, shape, dtype);
    const source = out[BLOCK] as Block;
    query.run(
      inputs,
      { source, offset: 0, dtype, layout: 'BTHD', rows, columns, heads, dim },
      view,
    );
    return out;
  } catch (error) {
    if (!given) out?.dispose();
    throw error;
  } finally {
    // Later work may reuse them at once, because it runs after this.
    for (const block of uploads) context.pool.free(block);
  }
}

function fitsStaging(context: Context, inputs: Query['inputs']): boolean {
  let bytes = 0;
  for (const input of inputs) {
    if (ArrayBuffer.isView(input?.source)) bytes += roundUp(input.source.byteLength, 64);
  }
  return bytes <= context.stagingCapacity;
}

function planUpload(context: Context, input: Dense, uploads: Block[], tx: Transaction): Dense {
  const { source: host, dtype } = input;
  if (!ArrayBuffer.isView(host)) return input;
  const bytes = host.length * bytesOf(dtype);
  const [block] = context.pool.allocate('tensors', bytes, 1, tx);
  uploads.push(block);
  const ranges = [{ block, offset: 0, bytes }];
  tx.onCommit(() => context.driver.upload({ ranges, deviceType: dtype, host, hostType: dtype }));
  return { ...input, source: block };
}
