// The codec is written once, as generators that yield whenever they wait for I/O. In memory nothing
// waits, so `runSync` finishes them in one call; over files, `runAsync` awaits what they yield.

export type Steps<T> = Generator<Promise<unknown>, T, void>;

/** Bytes with random access. */
export interface Source {
  readonly size: number;
  /** A range inside `size`. The view is read-only, and valid until this source's next read. */
  read(offset: number, length: number): Steps<Uint8Array>;
}

/** Bytes written in order. */
export interface Sink {
  /** The next `length` bytes of the output, which the caller fills before it claims more. */
  claim(length: number): Steps<Uint8Array>;
}

/** Told of each further amount of bytes that has been worked through. */
export type Advance = (bytes: number) => void;

export const ignoreProgress: Advance = () => {};

/** How much the codec handles at a time. It bounds memory, and stays in the processor's cache. */
export const CHUNK_BYTES = 2 * 2 ** 20;

export function runSync<T>(steps: Steps<T>): T {
  const step = steps.next();
  if (!step.done) throw new Error('A synchronous run was given a source or sink that waits');
  return step.value;
}

export async function runAsync<T>(steps: Steps<T>, signal?: AbortSignal): Promise<T> {
  for (;;) {
    signal?.throwIfAborted();
    const step = steps.next();
    if (step.done) return step.value;
    await step.value;
  }
}

// eslint-disable-next-line require-yield
function* immediately<T>(value: T): Steps<T> {
  return value;
}

/** Whether `bytes` lie at `offset`. */
export function* startsWith(source: Source, offset: number, bytes: Buffer): Steps<boolean> {
  if (offset + bytes.length > source.size) return false;
  return bytes.equals(yield* source.read(offset, bytes.length));
}

export function memorySource(bytes: Uint8Array): Source {
  return {
    size: bytes.length,
    read: (offset, length) => immediately(bytes.subarray(offset, offset + length)),
  };
}

export function memorySink(bytes: Uint8Array): Sink {
  let filled = 0;
  return { claim: (length) => immediately(bytes.subarray(filled, (filled += length))) };
}
