import { Block, type Slab } from '../memory/slab';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';
import type { Context } from './context';
import { rawBytes } from './driver';

/**
 * A buffer in which pages lie, as `locate` and `pageTable` give it.
 *
 * @example
 * ```ts
 * const { buffer, keyOffset } = cache.locate(0);
 * console.log(keyOffset < buffer.byteLength, buffer === cache.locate(9).buffer); // true true
 * ```
 */
export class DeviceBuffer {
  static readonly #known = new WeakMap<Slab, DeviceBuffer>();

  /** The size of the whole buffer, which other pages may share. */
  readonly byteLength: number;
  /** For an engine's addon, to pass to `get_buffer` in `metal_kv.h`. */
  readonly handle: object;
  readonly #context: Context;
  readonly #slab: Slab;

  private constructor(context: Context, slab: Slab) {
    this.#context = context;
    this.#slab = slab;
    this.byteLength = slab.bytes;
    this.handle = context.driver.bufferHandle(slab.buffer);
  }

  /** @internal The same object for the same slab. */
  static of(context: Context, slab: Slab): DeviceBuffer {
    const buffer = this.#known.get(slab) ?? new DeviceBuffer(context, slab);
    this.#known.set(slab, buffer);
    return buffer;
  }

  /**
   * Fills `target` with the raw bytes from `byteOffset` on, once queued work has written them.
   *
   * @example
   * ```ts
   * const { buffer, keyOffset } = cache.locate(0);
   * console.log(buffer.readInto(new Uint8Array(2), keyOffset).join(' ')); // 0 60
   * ```
   */
  readInto<T extends ArrayBufferView>(target: T, byteOffset = 0): T {
    this.#context.driver.assertUsable();
    if (this.#slab.isIdle) {
      throw new MetalKVError('ERR_DISPOSED', 'The buffer no longer holds any page');
    }
    if (!ArrayBuffer.isView(target) || target.byteLength === 0) {
      throw expected('target', 'a typed array that is not empty', target);
    }
    const bytes = target.byteLength;
    const offset = check.index('byteOffset', byteOffset, this.byteLength - bytes + 1);
    const host = new Uint8Array(target.buffer, target.byteOffset, bytes);
    const block = new Block(this.#slab, offset, bytes);
    this.#context.driver.download(rawBytes([{ block, offset: 0, bytes }], host));
    return target;
  }
}
