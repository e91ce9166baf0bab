import { type BigIntStats, constants } from 'node:fs';
import { type FileHandle, open, stat } from 'node:fs/promises';
import { fileURLToPath } from 'node:url';
import { expected } from '../errors';
import { cannot, withIoErrors } from './errors';

/** Node refuses to move 2 GiB or more in one call. */
const MAX_TRANSFER_BYTES = 2 ** 30;

/** Checks an argument that names a file: a string or a `file:` URL. */
export function filePath(name: string, value: unknown): string {
  let path = value;
  try {
    if (typeof value === 'object') path = fileURLToPath(value as URL);
  } catch {
    // Not a file URL, which the next line reports.
  }
  if (typeof path === 'string' && path !== '' && !path.includes('\0')) return path;
  throw expected(name, 'a file path', value);
}

/** Throws unless `stats` are those of a regular file. */
export function requireRegularFile(
  action: string,
  path: string,
  stats: { isFile(): boolean; isDirectory(): boolean },
): void {
  if (stats.isFile()) return;
  throw cannot(action, path, stats.isDirectory() ? 'it is a directory' : 'not a regular file');
}

/** Writes all of `bytes` at `position`, or at the file's own position if there is none. */
export async function writeFully(
  file: FileHandle,
  bytes: Uint8Array,
  position?: number,
): Promise<void> {
  for (let done = 0; done < bytes.length;) {
    const part = bytes.subarray(done, done + MAX_TRANSFER_BYTES);
    const at = position === undefined ? null : position + done;
    done += (await file.write(part, 0, part.length, at)).bytesWritten;
  }
}

/** A regular file, open for positional reads. Every failure is `ERR_IO`. */
export class InputFile {
  private constructor(
    readonly path: string,
    private readonly handle: FileHandle,
    private readonly opened: BigIntStats,
  ) {}

  /** The caller closes the file. */
  static open(path: string): Promise<InputFile> {
    return withIoErrors('read', path, async () => {
      // Without O_NONBLOCK, opening a named pipe would wait for a writer.
      const handle = await open(path, constants.O_RDONLY | constants.O_NONBLOCK);
      try {
        const stats = await handle.stat({ bigint: true });
        requireRegularFile('read', path, stats);
        return new InputFile(path, handle, stats);
      } catch (error) {
        await handle.close();
        throw error;
      }
    });
  }

  /** The size when the file was opened. */
  get size(): number {
    return Number(this.opened.size);
  }

  /** The permission bits. */
  get mode(): number {
    return Number(this.opened.mode) & 0o777;
  }

  /** Fills `target` from `position`. Check ranges against `size` first: a short file is `ERR_IO`. */
  readInto(target: Uint8Array, position: number): Promise<void> {
    return withIoErrors('read', this.path, async () => {
      for (let done = 0; done < target.length;) {
        const part = target.subarray(done, done + MAX_TRANSFER_BYTES);
        const { bytesRead } = await this.handle.read(part, 0, part.length, position + done);
        if (bytesRead === 0) {
          throw cannot('read', this.path, `it ends before byte ${position + target.length}`);
        }
        done += bytesRead;
      }
    });
  }

  /** Whether `path` names this file, through any link or spelling. */
  async isAt(path: string): Promise<boolean> {
    const other = await stat(path, { bigint: true }).catch(() => null);
    return other?.dev === this.opened.dev && other.ino === this.opened.ino;
  }

  /** Throws if the file was written to since it was opened. */
  async requireUnchanged(): Promise<void> {
    const now = await withIoErrors('read', this.path, () => this.handle.stat({ bigint: true }));
    if (now.size !== this.opened.size || now.mtimeNs !== this.opened.mtimeNs) {
      throw cannot('read', this.path, 'it changed while it was being read');
    }
  }

  close(): Promise<void> {
    return withIoErrors('close', this.path, () => this.handle.close());
  }
}

/** Opens `path` for as long as `use` runs. */
export async function withInputFile<T>(
  path: string,
  use: (file: InputFile) => Promise<T>,
): Promise<T> {
  const file = await InputFile.open(path);
  try {
    return await use(file);
  } finally {
    await file.close();
  }
}
