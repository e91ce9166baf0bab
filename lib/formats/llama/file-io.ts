// Files as the codec's sources and sinks.

import type { FileHandle } from 'node:fs/promises';
import { type InputFile, writeFully } from '../../util/io/file';
import { allocate } from './bytes';
import { CHUNK_BYTES, type Sink, type Source, type Steps } from './steps';

/** What is needed of an `InputFile`. Bytes in memory can be one too. */
export type Input = Pick<InputFile, 'size' | 'readInto'>;

export class FileSource implements Source {
  readonly size: number;
  private buffer = allocate(CHUNK_BYTES);

  constructor(private readonly file: Input) {
    this.size = file.size;
  }

  *read(offset: number, length: number): Steps<Uint8Array> {
    if (length > this.buffer.length) this.buffer = allocate(length);
    const bytes = this.buffer.subarray(0, length);
    if (length > 0) yield this.file.readInto(bytes, offset);
    return bytes;
  }
}

/** Takes claims of up to `CHUNK_BYTES`. */
export class FileSink implements Sink {
  private readonly buffer = allocate(2 * CHUNK_BYTES);
  private filled = 0;

  constructor(private readonly file: FileHandle) {}

  *claim(length: number): Steps<Uint8Array> {
    if (this.filled + length > this.buffer.length) yield this.flush();
    this.filled += length;
    return this.buffer.subarray(this.filled - length, this.filled);
  }

  async flush(): Promise<void> {
    await writeFully(this.file, this.buffer.subarray(0, this.filled));
    this.filled = 0;
  }
}
