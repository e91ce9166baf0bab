// Bytes that are read once, from start to end: of a file or of a stream.

import type { Readable } from 'node:stream';
import { types } from 'node:util';
import { untilAborted } from '../util/abort';
import { expected, MetalKVError } from '../util/errors';
import type { InputFile } from '../util/io/file';
import { streamFailure } from '../util/io/stream';

export interface Source {
  /** How errors call it. */
  readonly name: string;
  /** Unknown for a stream. */
  readonly size?: number;
  /** Fills `target` with the next bytes, and gives their number: fewer only at the end. Calls may overlap. */
  read(target: Uint8Array): Promise<number>;
}

export function fileSource(file: InputFile): Source {
  let position = 0;
  return {
    name: `'${file.path}'`,
    size: file.size,
    async read(target) {
      const start = position;
      const count = Math.min(target.length, file.size - start);
      position += count;
      await file.readInto(target.subarray(0, count), start);
      return count;
    },
  };
}

/** `signal` ends a read that waits for the stream. */
export function streamSource(stream: Readable, signal?: AbortSignal): Source {
  const chunks: AsyncIterator<unknown> = stream[Symbol.asyncIterator]();
  let rest: Uint8Array = new Uint8Array();
  let latest = Promise.resolve(0);

  async function fill(target: Uint8Array): Promise<number> {
    let filled = 0;
    while (filled < target.length) {
      if (rest.length === 0) {
        const next = await untilAborted(chunks.next(), signal).catch((error) =>
          streamFailure('read', error),
        );
        if (next.done) break;
        if (!types.isUint8Array(next.value)) throw expected('source', 'bytes', next.value);
        rest = next.value;
      }
      const part = rest.subarray(0, target.length - filled);
      target.set(part, filled);
      filled += part.length;
      rest = rest.subarray(part.length);
    }
    return filled;
  }

  return { name: 'the stream', read: (target) => (latest = latest.then(() => fill(target))) };
}

/** The error "Cannot load `source`: `reason`". */
export function refusal(
  source: Source,
  reason: string,
  code: 'ERR_CORRUPT' | 'ERR_UNSUPPORTED' | 'ERR_INCOMPATIBLE' = 'ERR_CORRUPT',
): MetalKVError {
  return new MetalKVError(code, `Cannot load ${source.name}: ${reason}`);
}

/** Reads all of `target`, which is a part of `what`. */
export async function readExactly<T extends Uint8Array>(
  source: Source,
  target: T,
  what: string,
): Promise<T> {
  if ((await source.read(target)) === target.length) return target;
  throw refusal(source, `it is cut short, in ${what}`);
}

/** Checks that were written for arguments also run on what a file says. Then the file is to blame. */
export function blame(source: Source, error: unknown): unknown {
  if (!(error instanceof MetalKVError)) return error;
  if (!['ERR_INVALID_ARGUMENT', 'ERR_OUT_OF_RANGE', 'ERR_CAPACITY'].includes(error.code))
    return error;
  return refusal(source, `its header is not valid. ${error.message}`);
}

export function checkingHeader<T>(source: Source, run: () => T): T {
  try {
    return run();
  } catch (error) {
    throw blame(source, error);
  }
}
