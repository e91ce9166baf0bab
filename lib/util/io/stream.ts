// Streams that users hand us, which may be in any state.

import type { Readable, Writable } from 'node:stream';
import { finished } from 'node:stream/promises';
import { untilAborted } from '../abort';
import { messageOf, MetalKVError } from '../errors';

export function isReadable(value: unknown): value is Readable {
  const stream = (value ?? {}) as Record<string | symbol, unknown>;
  const methods = [stream.pipe, stream.destroy, stream[Symbol.asyncIterator]];
  return methods.every((method) => typeof method === 'function');
}

export function isWritable(value: unknown): value is Writable {
  const { write, end, on } = (value ?? {}) as Record<string, unknown>;
  return [write, end, on].every((method) => typeof method === 'function');
}

/** Throws a stream's own error as `ERR_IO`. */
export function streamFailure(action: 'read' | 'write', error: unknown): never {
  if (error instanceof MetalKVError) throw error;
  const message = `Cannot ${action} the stream: ${messageOf(error)}`;
  throw new MetalKVError('ERR_IO', message, { cause: error });
}

/**
 * Writes all of `parts` and ends the stream, or else destroys it. Node's `pipeline` would wait for
 * ever for a stream to drain that has already closed, or that somebody else ends.
 */
export async function writeStream(
  stream: Writable,
  parts: AsyncIterable<Uint8Array>,
  signal?: AbortSignal,
): Promise<void> {
  // Also aborted when the stream is done, in any way.
  const stop = new AbortController();
  const done = untilAborted(finished(stream, { readable: false }), signal);
  done.then(
    () => stop.abort(new Error('it was ended before all was written')),
    (error) => stop.abort(error),
  );
  const assertOpen = (): void => {
    stop.signal.throwIfAborted();
    if (stream.errored) throw stream.errored;
    if (stream.writableEnded) throw new Error('it has been ended');
    if (stream.destroyed) throw new Error('it has been destroyed');
  };
  let hasWrittenAll = false;
  try {
    for await (const part of parts) {
      assertOpen();
      if (stream.write(part)) continue;
      await untilAborted(new Promise((resolve) => stream.once('drain', resolve)), stop.signal);
    }
    assertOpen();
    hasWrittenAll = true;
    stream.end();
    await done;
  } catch (error) {
    // One that somebody else has ended may still be flushing what they wrote.
    if (hasWrittenAll || !stream.writableEnded) stream.destroy?.(error as Error);
    signal?.throwIfAborted();
    streamFailure('write', error);
  }
}
