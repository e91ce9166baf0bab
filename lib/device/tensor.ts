import { type Block, bufferAbove } from '../memory/slab';
import type { Transaction } from '../memory/transaction';
import * as check from '../util/check';
import { expected, hasCode, MetalKVError, show } from '../util/errors';
import { checkOwn, type Context } from './context';
import type { Transfer } from './driver';
import { bytesOf, type TensorType } from './dtype';
import { assertLive, Handle, LIFETIME, Lifetime } from './handle';
import {
  type HostData,
  type HostTarget,
  hostTarget,
  type HostValues,
  hostValues,
  newHostArray,
} from './host-data';

/** @internal */
export const BLOCK = Symbol('block');

export function elementCount(shape: readonly number[]): number {
  let count = 1;
  // A size of 0 wins even if the others have overflowed.
  for (let axis = 0; axis < shape.length; axis++)
    count = shape[axis] === 0 ? 0 : count * shape[axis];
  return count;
}

export function checkShape(name: string, shape: unknown): number[] {
  const sizes = check.list(name, shape, check.integer);
  if (Number.isSafeInteger(elementCount(sizes) * 4)) return sizes;
  throw expected(name, 'fewer than 2^51 elements', shape, 'ERR_OUT_OF_RANGE');
}

export function checkLength(name: string, length: number, shape: readonly number[]): void {
  if (length === elementCount(shape)) return;
  throw new MetalKVError(
    'ERR_SHAPE_MISMATCH',
    `Expected ${elementCount(shape)} values for ${name} of shape ${show(shape)}, received ${length}`,
  );
}

/**
 * An array in device memory. `device.tensor()` makes one, and so do `fetch` and `attend`.
 *
 * @example
 * ```ts
 * using out = cache.attend(queries);
 * console.log(out.shape, out.dtype, out.size, out.byteLength); // [ 1, 1, 8, 64 ] f32 512 2048
 * ```
 */
export class Tensor extends Handle {
  /** The size of each axis. */
  readonly shape: readonly number[];
  /** The type of its elements. */
  readonly dtype: TensorType;
  /** The number of its elements. */
  readonly size: number;
  readonly #block: Block | null;

  private constructor(context: Context, shape: number[], dtype: TensorType, block: Block | null) {
    checkOwn(context, 'Tensor', 'device.tensor()');
    super(new Lifetime(context, 'tensor', releaser(context, block)));
    // Counted first, since a frozen array is slow to read.
    this.size = elementCount(shape);
    this.shape = Object.freeze(shape);
    this.dtype = dtype;
    this.#block = block;
  }

  /** @internal Its contents are undefined until written. In `tx`, it has no address before the commit. */
  static allocate(context: Context, shape: number[], dtype: TensorType, tx?: Transaction): Tensor {
    const bytes = elementCount(shape) * bytesOf(dtype);
    const block = bytes > 0 ? context.pool.allocate('tensors', bytes, 1, tx)[0] : null;
    return new Tensor(context, shape, dtype, block);
  }

  /** @internal */
  static upload(context: Context, values: HostValues, shape: number[]): Tensor {
    const tensor = Tensor.allocate(context, shape, values.dtype);
    try {
      if (tensor.#block) context.driver.upload(tensor.#transfer(tensor.#block, values));
    } catch (error) {
      tensor.dispose();
      throw error;
    }
    return tensor;
  }

  /** @internal */
  static adopt(context: Context, memory: unknown, shape: number[], dtype: TensorType): Tensor {
    const bytes = elementCount(shape) * bytesOf(dtype);
    if (bytes === 0) throw expected('shape', 'at least one element', shape);
    const block = context.pool.adopt(context.driver.adopt(memory, bytes), bytes);
    return new Tensor(context, shape, dtype, block);
  }

  /** @internal Null if it has no elements. */
  get [BLOCK](): Block | null {
    return this.#block;
  }

  /** The size of its elements together. */
  get byteLength(): number {
    return this.size * bytesOf(this.dtype);
  }

  /** For `get_tensor` in `metal_kv.h`, through which an engine's kernels read and write it. */
  get handle(): object {
    assertLive(this);
    // The pool may move a block, so the addon asks where it is each time.
    return () => {
      assertLive(this);
      const block = this.#block;
      if (!block) throw expected('tensor', 'at least one element', this.shape);
      const buffer = this[LIFETIME].context.driver.bufferHandle(block.slab.buffer);
      return [buffer, block.offset, this.byteLength];
    };
  }

  /**
   * Replaces its contents. Work that is already queued still sees the old ones. Floats are
   * converted to its `dtype`.
   *
   * @example
   * ```ts
   * using tensor = device.tensor([1, 2], [2]);
   * tensor.write([3, 4]);
   * console.log(tensor.toFloat32Array().join(' ')); // 3 4
   * ```
   */
  write(data: HostData): void {
    const values = hostValues('data', data, this.dtype);
    assertLive(this);
    checkLength('data', values.array.length, this.shape);
    if (this.#block) this[LIFETIME].context.driver.upload(this.#transfer(this.#block, values));
  }

  /**
   * Its values as f32. It blocks until the work that writes them has run.
   *
   * @example
   * ```ts
   * using tensor = device.tensor([0.1], [1], 'f16');
   * console.log(tensor.toFloat32Array()[0]); // 0.0999755859375
   * ```
   */
  toFloat32Array(): Float32Array {
    assertLive(this);
    return this.#asFloats(this.readInto(this.#newArray()));
  }

  /**
   * Fills an array of exactly its size, and returns that. It blocks like `toFloat32Array`.
   *
   * @example
   * ```ts
   * using tensor = device.tensor([1], [1], 'bf16');
   * console.log(tensor.readInto(new Uint16Array(1))[0].toString(16)); // 3f80
   * ```
   */
  readInto<T extends HostTarget>(target: T): T {
    assertLive(this);
    const host = hostTarget(target, this.dtype, this.size);
    if (this.#block) this[LIFETIME].context.driver.download(this.#transfer(this.#block, host));
    return target;
  }

  /**
   * Its values at the time of the call, as f32 or in `target`, without blocking the event loop. The
   * tensor may be overwritten or disposed before they arrive.
   *
   * @example
   * ```ts
   * using tensor = device.tensor([1, 2], [2]);
   * console.log((await tensor.read()).join(' ')); // 1 2
   * ```
   */
  read(): Promise<Float32Array>;
  /** A `target` is filled as by `readInto`. */
  read<T extends HostTarget>(target: T): Promise<T>;
  async read(target?: HostTarget): Promise<HostTarget> {
    assertLive(this);
    if (target === undefined) return this.#asFloats(await this.read(this.#newArray()));
    const { driver, pool } = this[LIFETIME].context;
    const host = hostTarget(target, this.dtype, this.size);
    if (!this.#block || driver.tryDownload(this.#transfer(this.#block, host))) return target;

    let copy: Block;
    try {
      // Rounded, so that reads of tensors of many sizes reuse the same few blocks.
      [copy] = pool.allocate('tensors', bufferAbove(this.byteLength), 1);
    } catch (error) {
      if (hasCode(error, 'ERR_OUT_OF_MEMORY')) return this.readInto(target);
      throw error;
    }
    try {
      const bytes = this.byteLength;
      driver.copy([{ source: this.#block, sourceOffset: 0, target: copy, targetOffset: 0, bytes }]);
      await driver.downloadAsync(this.#transfer(copy, host));
    } finally {
      if (!driver.closed) pool.free(copy);
    }
    return target;
  }

  #newArray(): Float32Array | Int32Array {
    const ArrayType = this.dtype === 'i32' ? Int32Array : Float32Array;
    return newHostArray<Float32Array | Int32Array>(ArrayType, this.size);
  }

  #asFloats(values: Float32Array | Int32Array): Float32Array {
    return this.dtype === 'i32' ? Float32Array.from(values) : (values as Float32Array);
  }

  #transfer(block: Block, { array, type }: Omit<HostValues, 'dtype'>): Transfer {
    const ranges = [{ block, offset: 0, bytes: this.byteLength }];
    return { ranges, deviceType: this.dtype, host: array, hostType: type };
  }
}

/** A result with tensors of its own. */
export interface OwnsTensors extends Disposable {
  /** Disposes the tensors that were made for it. */
  dispose(): void;
}

/** @internal The methods are not enumerable, so the result can be spread, or given as an option. */
export function owning<T extends object>(result: T, tensors: readonly Tensor[]): T & OwnsTensors {
  const method = { value: () => tensors.forEach((tensor) => tensor.dispose()) };
  return Object.defineProperties(result as T & OwnsTensors, {
    dispose: method,
    [Symbol.dispose]: method,
  });
}

function releaser({ pool }: Context, block: Block | null): { release(): void } {
  return { release: () => block && pool.free(block) };
}
