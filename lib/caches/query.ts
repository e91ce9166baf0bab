// What the operations that take queries have in common.

import type { Context } from '../device/context';
import type { View } from '../device/driver';
import { bytesOf, MAX_HEAD_DIM, MAX_WIDTH, type TensorType } from '../device/dtype';
import { checkOutput, denseOf, operandOf } from '../device/input';
import type { Dense } from '../device/packet';
import { BLOCK, Tensor } from '../device/tensor';
import type { Block } from '../memory/slab';
import { OPEN_ENDED } from '../sequence/activity';
import type { Layer } from '../sequence/layer';
import { viewOf } from '../sequence/view';
import { expected, MetalKVError } from '../util/errors';
import { roundUp } from '../util/numbers';

export interface Query {
  /** The first is the queries, whose rows and columns the result shares. */
  inputs: readonly (Dense | undefined)[];
  /** The result's last axes, its dtype, and the caller's tensor for it, if any. */
  axes: readonly number[];
  dtype: TensorType;
  out: unknown;
  /** Encodes the operation, with inputs that the device can take. */
  run(inputs: (Dense | undefined)[], out: Dense, view: View): void;
}

/** The batch size that queries must have. */
export function batchOf(layer: Layer): number {
  layer.assertCan('attend', OPEN_ENDED);
  if (layer.rows.length > 0) return layer.rows.length;
  throw new MetalKVError('ERR_STATE', 'The cache is empty: append first');
}

export function runQuery(layer: Layer, query: Query): Tensor {
  const { context, spec } = layer;
  const { rows, columns } = query.inputs[0] as Dense;
  for (const { name, dim } of spec.planes) {
    if (dim <= MAX_HEAD_DIM) continue;
    throw expected(`the head size of ${name}`, `at most ${MAX_HEAD_DIM}`, dim, 'ERR_UNSUPPORTED');
  }
  if (query.axes.reduce((count, size) => count * size) > MAX_WIDTH) {
    throw expected('the result', 'at most 2^28 values a query', query.axes, 'ERR_OUT_OF_RANGE');
  }
  if (columns === 0) throw expected('the number of queries', 'at least 1', 0, 'ERR_SHAPE_MISMATCH');
  const view = viewOf(layer, columns);
  const shape = [rows, columns, ...query.axes];
  const given =
    query.out === undefined
      ? undefined
      : checkOutput(context, 'out', query.out, shape, [query.dtype]);
  if (given && query.inputs.some((input) => input?.source === given[BLOCK])) {
    throw new MetalKVError('ERR_INVALID_ARGUMENT', 'The tensor given as out is also an input');
  }

  const out = given ?? Tensor.allocate(context, shape, query.dtype);
  const uploads: Block[] = [];
  try {
    const inputs = fitsStaging(context, query.inputs)
      ? [...query.inputs]
      : query.inputs.map((input) => input && onDevice(context, input, uploads));
    const heads = query.axes.length === 1 ? 1 : undefined;
    query.run(
      inputs,
      denseOf(operandOf(context, 'out', out, out.dtype === 'i32' ? 'i32' : undefined), { heads }),
      view,
    );
  } catch (error) {
    if (!given) out.dispose();
    throw error;
  } finally {
    // Later work may reuse them at once, because it runs after this.
    for (const block of uploads) context.pool.free(block);
  }
  return out;
}

function fitsStaging(context: Context, inputs: Query['inputs']): boolean {
  let bytes = 0;
  for (const input of inputs) {
    if (ArrayBuffer.isView(input?.source)) bytes += roundUp(input.source.byteLength, 64);
  }
  return bytes <= context.stagingCapacity;
}

function onDevice({ pool, driver }: Context, input: Dense, uploads: Block[]): Dense {
  const { source: host, dtype } = input;
  if (!ArrayBuffer.isView(host)) return input;
  const bytes = host.length * bytesOf(dtype);
  const [block] = pool.allocate('tensors', bytes, 1);
  uploads.push(block);
  driver.upload({
    ranges: [{ block, offset: 0, bytes }],
    deviceType: dtype,
    host,
    hostType: dtype,
  });
  return { ...input, source: block };
}
