// What the caches take as inputs, and the checks that turn one into a tensor of a known shape.

import { types } from 'node:util';
import type { Block } from '../memory/slab';
import * as check from '../util/check';
import { expected, MetalKVError, show } from '../util/errors';
import type { HostArray } from './addon';
import type { Context } from './context';
import { LAYOUTS, type Layout, MAX_POSITION, MAX_WIDTH, type TensorType } from './dtype';
import { assertLive, LIFETIME } from './handle';
import { assertAttached, encode, type HostData, hostValues } from './host-data';
import type { Dense } from './packet';
import { BLOCK, checkLength, checkShape, Tensor } from './tensor';

/**
 * Values in JavaScript's memory, with their shape. They may be changed as soon as the call returns.
 */
export interface HostInput<Shape extends ArrayLike<number> = readonly number[]> {
  /** The values, the last axis fastest. */
  data: HostData;
  /** The size of each axis, in the order of `layout`. */
  shape: Shape;
  /** Their type. A `Uint16Array` needs it, and floats are converted to it. */
  dtype?: TensorType | undefined;
  /** The order of the axes. Default `'BTHD'`. */
  layout?: Layout | undefined;
}

/** A tensor whose axes are in another order than `'BTHD'`. */
export interface TensorInput {
  /** The tensor. */
  data: Tensor;
  /** The order of its axes. */
  layout?: Layout | undefined;
}

/** What a cache reads: a tensor on its device, or values on the host. */
export type Input = Tensor | HostInput<ArrayLike<number>> | TensorInput;

/** An input whose kind and length have been checked. */
export interface Operand {
  readonly name: string;
  readonly source: Tensor | HostArray;
  readonly shape: readonly number[];
  readonly dtype: TensorType;
  readonly layout: Layout;
}

const INPUT_KEYS = ['data', 'shape', 'dtype', 'layout'] as const;

export function checkTensor(context: Context, name: string, value: unknown): Tensor {
  if (!(value instanceof Tensor)) throw expected(name, 'a Tensor', value);
  assertLive(value, name);
  context.assertSame(name, value[LIFETIME].context);
  return value;
}

/** An operand of floats, or of `'i32'`. */
export function operandOf(context: Context, name: string, input: unknown, kind?: 'i32'): Operand {
  const operand = parse(context, name, input, kind);
  if ((operand.dtype === 'i32') === (kind === 'i32')) return operand;
  throw expected(`the dtype of ${name}`, kind ? "'i32'" : 'a float type', operand.dtype);
}

function parse(context: Context, name: string, input: unknown, kind?: 'i32'): Operand {
  if (input instanceof Tensor) return fromTensor(context, name, input, 'BTHD');
  if (typeof input !== 'object' || input === null || !('data' in input)) {
    throw expected(name, 'a Tensor or { data, shape }', input);
  }
  const { data, shape, dtype, layout = 'BTHD' } = check.options(name, input, INPUT_KEYS);
  const order = check.oneOf('layout', layout, LAYOUTS);
  if (data instanceof Tensor) {
    if (shape === undefined && dtype === undefined) return fromTensor(context, name, data, order);
    throw expected(name, 'no shape or dtype beside a Tensor, which has its own', { shape, dtype });
  }
  const sizes = checkShape('shape', shape);
  const values = hostValues(name, data, dtype ?? (Array.isArray(data) ? kind : undefined));
  checkLength(name, values.array.length, sizes);
  const source =
    values.type === values.dtype ? values.array : encode(name, data as number[], values.dtype);
  return { name, source, shape: sizes, dtype: values.dtype, layout: order };
}

function fromTensor(context: Context, name: string, tensor: Tensor, layout: Layout): Operand {
  const { shape, dtype } = checkTensor(context, name, tensor);
  return { name, source: tensor, shape, dtype, layout };
}

/** Like `operandOf`, but a bare `Float32Array` is `rows` rows of as many tokens as it holds. */
export function tokensOf(
  context: Context,
  input: unknown,
  { name, heads, dim }: { name: string; heads: number; dim: number },
  rows: number,
): Operand {
  if (!types.isFloat32Array(input)) return operandOf(context, name, input);
  assertAttached(name, input);
  const columns = input.length / (rows * heads * dim);
  if (!Number.isInteger(columns)) {
    const what = `a multiple of ${rows * heads * dim} (${rows} rows of ${heads} x ${dim})`;
    throw expected(`the length of ${name}`, what, input.length, 'ERR_SHAPE_MISMATCH');
  }
  return { name, source: input, shape: [rows, columns, heads, dim], dtype: 'f32', layout: 'BTHD' };
}

/** The sizes that an operand must have. One that is left out may be anything. */
export type Sizes = Partial<Pick<Dense, 'rows' | 'columns' | 'heads' | 'dim'>>;

/** Checks an operand's shape. Where one head is wanted, the axis of heads may be left out. */
export function denseOf(operand: Operand, want: Sizes): Dense {
  const { name, shape, layout } = operand;
  const headless = shape.length === 3 && want.heads === 1;
  const headMajor = layout === 'BHTD' && !headless;
  const rows = shape[0];
  const columns = shape[headMajor ? 2 : 1];
  const heads = headless ? 1 : shape[headMajor ? 1 : 2];
  const dim = shape[shape.length - 1];
  const matches =
    (headless || shape.length === 4) &&
    rows > 0 &&
    heads * dim > 0 &&
    rows === (want.rows ?? rows) &&
    columns === (want.columns ?? columns) &&
    heads === (want.heads ?? heads) &&
    dim === (want.dim ?? dim);
  if (!matches) {
    const axes = [want.rows ?? 'batch', want.columns ?? 'tokens', want.dim ?? 'dim'];
    if (!headless) axes.splice(layout === 'BHTD' ? 1 : 2, 0, want.heads ?? 'heads');
    throw expected(name, `the shape [ ${axes.join(', ')} ]`, shape, 'ERR_SHAPE_MISMATCH');
  }
  if (columns > MAX_POSITION || heads * dim > MAX_WIDTH) {
    throw expected(name, 'under 2^31 tokens of at most 2^28 values', shape, 'ERR_OUT_OF_RANGE');
  }
  const { dtype } = operand;
  return { source: sourceOf(operand), offset: 0, dtype, layout, rows, columns, heads, dim };
}

/** Checked again, since a getter on a later argument may have disposed or detached it. */
function sourceOf({ name, source, shape }: Operand): Block | HostArray {
  if (source instanceof Tensor) {
    assertLive(source, name);
    return source[BLOCK] ?? new Uint8Array(0);
  }
  assertAttached(name, source);
  checkLength(name, source.length, shape);
  return source;
}

/** The operand, which must have exactly `shape`, seen as `[rows, 1, 1, everything else]`. */
export function flatDenseOf(operand: Operand, shape: readonly number[], rows: number): Dense {
  if (!sameShape(operand.shape, shape) || operand.layout !== 'BTHD') {
    throw expected(operand.name, `the shape ${show(shape)}`, operand.shape, 'ERR_SHAPE_MISMATCH');
  }
  const dim = shape.reduce((count, size) => count * size, 1) / rows;
  return denseOf({ ...operand, shape: [rows, 1, 1, dim] }, {});
}

export function sameShape(a: readonly number[], b: readonly number[]): boolean {
  return a.length === b.length && a.every((size, axis) => size === b[axis]);
}

/** Checks a tensor that the caller gave for a result. */
export function checkOutput(
  context: Context,
  name: string,
  value: unknown,
  shape: readonly number[],
  dtypes: readonly TensorType[],
): Tensor {
  const tensor = checkTensor(context, name, value);
  check.oneOf(`the dtype of ${name}`, tensor.dtype, dtypes);
  if (sameShape(tensor.shape, shape)) return tensor;
  throw new MetalKVError(
    'ERR_SHAPE_MISMATCH',
    `Expected the shape ${show(shape)} for ${name}, received ${show(tensor.shape)}`,
  );
}
