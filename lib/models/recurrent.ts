import { FLOAT_TYPES, type FloatType, Plane } from '../device/dtype';
import { checkShape, elementCount } from '../device/tensor';
import { StateRetention } from '../sequence/retention';
import * as check from '../util/check';
import { expected } from '../util/errors';
import { type Description, pagedSpec } from './description';

/** The options of a `RecurrentCache`. */
export interface RecurrentCacheOptions<Shape extends ArrayLike<number> = readonly number[]> {
  /** The shape of each of a row's states, without the batch axis. */
  shapes: readonly Shape[];
  /** One type for all states, or one for each. Default `'f32'`. */
  dtype?: FloatType | readonly FloatType[] | undefined;
}

export function describeRecurrent(options: unknown): Description<RecurrentCacheOptions> {
  const given = check.options('options', options, ['shapes', 'dtype']);
  const dtype = check.oneOrList('dtype', given.dtype ?? 'f32', (name, value) =>
    check.oneOf(name, value, FLOAT_TYPES),
  );
  const shapes = Object.freeze(
    check.list('shapes', given.shapes, checkShape).map((s) => Object.freeze(s)),
  );
  if (shapes.length === 0 || shapes.some((shape) => shape.includes(0))) {
    throw expected('shapes', 'at least one shape, and no size of 0', given.shapes);
  }
  if (Array.isArray(dtype) && dtype.length !== shapes.length) {
    throw expected('dtype', `one type, or ${shapes.length}`, dtype);
  }
  const dtypeOf = (i: number): FloatType => (Array.isArray(dtype) ? dtype[i] : dtype);
  const planes = shapes.map(
    (shape, i) => new Plane(`state[${shape.join(',')}]`, dtypeOf(i), 1, elementCount(shape)),
  );
  return {
    spec: pagedSpec('recurrent', planes, Infinity, new StateRetention()),
    options: { shapes, dtype: Object.freeze(dtype) },
  };
}
