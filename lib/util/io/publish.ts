import { type FileHandle, open, readlink, realpath, rename, stat, unlink } from 'node:fs/promises';
import { basename, dirname, isAbsolute, join, sep } from 'node:path';
import { hasCode } from '../errors';
import { cannot, withIoErrors } from './errors';
import { requireRegularFile } from './file';
import { sweepTemporaryFiles, temporaryName } from './temporary';

export interface PublishOptions {
  /** Permissions, less the umask. By default those of the file being replaced, or `0o666`. */
  mode?: number;
  /** Once aborted, the file is not published, and the call rejects with the signal's reason. */
  signal?: AbortSignal;
  /**
   * Whether to first remove what killed processes left in the directory (default `true`). That
   * lists the directory: a writer of many files calls `sweepTemporaryFiles` itself, less often.
   */
  sweep?: boolean;
}

/**
 * Creates or replaces a file, atomically and durably: even after a crash, `path` holds the old
 * file or all of the new one. `write` fills a temporary file beside it; if anything fails, that
 * file is removed. A symbolic link is written through. File-system failures are `ERR_IO`.
 */
export function publishFile<T>(
  path: string,
  write: (file: FileHandle) => Promise<T>,
  { mode, signal, sweep = true }: PublishOptions = {},
): Promise<T> {
  return withIoErrors('write', path, async () => {
    const replacedMode = await modeOfExisting(path);
    const target = await followLinks(path);
    const directory = dirname(target);
    if (sweep) await sweepTemporaryFiles(directory);

    const temporary = join(directory, temporaryName());
    const file = await open(temporary, 'wx', mode ?? replacedMode ?? 0o666);
    let result: T;
    try {
      try {
        result = await write(file);
        await file.sync();
      } finally {
        await file.close();
      }
      signal?.throwIfAborted();
      await rename(temporary, target);
    } catch (error) {
      await unlink(temporary).catch(() => {});
      throw error;
    }
    await syncDirectory(directory);
    return result;
  });
}

/** Also refuses what a rename must not replace, such as a device or a pipe. */
async function modeOfExisting(path: string): Promise<number | undefined> {
  try {
    const stats = await stat(path);
    requireRegularFile('write', path, stats);
    return stats.mode & 0o777;
  } catch (error) {
    if (!hasCode(error, 'ENOENT')) throw error;
    if (path.endsWith(sep)) throw cannot('write', path, 'it names a directory');
    return undefined;
  }
}

/** Like `realpath`, but the file need not exist yet. */
async function followLinks(path: string): Promise<string> {
  const directory = await realpath(dirname(path));
  const link = await readlink(path).catch(() => null);
  if (link === null) return join(directory, basename(path));
  // Not `join`, which would cancel a `..` against a name that may itself be a link.
  return followLinks(isAbsolute(link) ? link : directory + sep + link);
}

/** Makes a rename durable, where the file system and our permissions allow it. */
async function syncDirectory(path: string): Promise<void> {
  try {
    const directory = await open(path, 'r');
    await directory.sync().finally(() => directory.close());
  } catch (error) {
    const isRefusal = ['EACCES', 'EINVAL', 'ENOTSUP', 'EPERM'].some((code) => hasCode(error, code));
    if (!isRefusal) throw error;
  }
}
