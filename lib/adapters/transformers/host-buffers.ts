import { isDeepStrictEqual } from 'node:util';
import { newHostArray } from '../../device/host-data';
import { roundUp } from '../../util/numbers';

/** The most memory that one model keeps between its calls. */
const MAX_SPARE_BYTES = 256 * 2 ** 20;
/**
 * How much larger than needed a new buffer is, so that the next turns of a conversation fit too.
 */
const HEADROOM = 1.25;

/**
 * Names a past, which is what transformers.js calls the K/V of earlier tokens. Within one model and
 * prefix cache, equal labels mean equal K/V.
 */
export interface Label {
  /** That of the prefix cache. */
  readonly epoch: number;
  readonly salt: string;
  readonly tokens: BigInt64Array;
}

/** The host memory of one call's past. Disposing it passes the memory on to a later call. */
export interface Loan extends Disposable {
  /** A buffer of at least each size, which `fill` has filled for that label, now or before. */
  take(
    label: Label,
    sizes: readonly number[],
    fill: (buffers: ArrayBuffer[]) => void,
  ): ArrayBuffer[];
}

interface Filled {
  readonly label: Label;
  readonly buffers: ArrayBuffer[];
}

/**
 * Keeps the arrays of the last hit for the next one. New arrays would cost more than filling them
 * does, in page faults and in the garbage collections that V8 starts as their total grows. And if
 * the next hit has the same past, they need no filling, since the model only reads them.
 *
 * There is a buffer for each tensor, because transformers.js drops the byte offset of a
 * `Float16Array`.
 */
export class HostBuffers {
  #spare: Filled | undefined;

  borrow(): Loan {
    let taken: Filled | undefined;
    return {
      take: (label, sizes, fill) => {
        const spare = this.#spare;
        this.#spare = undefined;
        const buffers = sizes.map((bytes, i) => atLeast(bytes, spare?.buffers[i]));
        // A runtime that runs in a worker may have detached them.
        const isSame = buffers.every((buffer, i) => buffer === spare?.buffers[i]);
        if (!isSame || !isDeepStrictEqual(label, spare?.label)) fill(buffers);
        taken = { label, buffers };
        return buffers;
      },
      [Symbol.dispose]: () => {
        const bytes = taken?.buffers.reduce((sum, buffer) => sum + buffer.byteLength, 0);
        if (bytes !== undefined && bytes <= MAX_SPARE_BYTES) this.#spare = taken;
      },
    };
  }
}

function atLeast(bytes: number, spare: ArrayBuffer | undefined): ArrayBuffer {
  if (spare && spare.byteLength >= bytes) return spare;
  return newHostArray(ArrayBuffer, roundUp(bytes * HEADROOM, 4));
}
