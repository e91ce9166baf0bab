import { newHostArray } from '../../device/host-data';

/** The most memory that one model keeps between its calls. */
const MAX_SPARE_BYTES = 256 * 2 ** 20;
/** So that the next turns of a conversation still fit. */
const HEADROOM = 1.25;

/** The host memory of one call's past. Disposing it passes the memory on to a later call. */
export interface Loan extends Disposable {
  /** At least that many bytes, with stale contents. */
  take(bytes: number): ArrayBuffer;
}

/**
 * New arrays for every hit would cost more than filling them does: in page faults, and in the full
 * garbage collections that V8 starts as their total grows. There is a buffer for each tensor,
 * because transformers.js drops the byte offset of a `Float16Array`.
 */
export class HostBuffers {
  #spare: ArrayBuffer[] = [];

  borrow(): Loan {
    const taken: ArrayBuffer[] = [];
    return {
      take: (bytes) => {
        const spare = this.#spare.shift();
        const fits = spare !== undefined && spare.byteLength >= bytes;
        taken.push(fits ? spare : newHostArray(ArrayBuffer, Math.ceil((bytes * HEADROOM) / 4) * 4));
        return taken[taken.length - 1];
      },
      [Symbol.dispose]: () => {
        const bytes = taken.reduce((sum, buffer) => sum + buffer.byteLength, 0);
        if (bytes > 0 && bytes <= MAX_SPARE_BYTES) this.#spare = taken;
      },
    };
  }
}
