import { type FileHandle, open, unlink } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { StateReader } from '../../formats/llama/state-reader';
import { withIoErrors } from '../../util/io/errors';
import { withInputFile } from '../../util/io/file';
import { temporaryName } from '../../util/io/temporary';

/**
 * Carries one state to or from the engine, which takes states only as files. It loses its name while
 * it is still empty, so no other user can open it, and it goes with the process however that ends.
 */
export class StateFile {
  private constructor(readonly handle: FileHandle) {}

  /** A new file, once `fill` has written it. The caller disposes it. */
  static create(fill: (file: StateFile) => Promise<unknown>): Promise<StateFile> {
    const path = join(tmpdir(), temporaryName());
    return withIoErrors('write a temporary file in', tmpdir(), async () => {
      const file = new StateFile(await open(path, 'wx+', 0o600));
      try {
        await unlink(path);
        await fill(file);
        return file;
      } catch (error) {
        file[Symbol.dispose]();
        throw error;
      }
    });
  }

  /** By which this process, and so the engine, can open it. */
  get path(): string {
    return `/dev/fd/${this.handle.fd}`;
  }

  read<T>(use: (state: StateReader) => Promise<T>): Promise<T> {
    return withInputFile(this.path, async (input) =>
      use(await StateReader.open(input, "the sequence's state")),
    );
  }

  /** Freeing a large file takes a while, and no more can go wrong with one that nobody will read. */
  [Symbol.dispose](): void {
    this.handle.close().catch(() => {});
  }
}
