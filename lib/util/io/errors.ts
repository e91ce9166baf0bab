import { MetalKVError, messageOf } from '../errors';

const CAUSES: Record<string, string> = {
  EACCES: 'permission denied',
  EDQUOT: 'the disk quota is used up',
  EFBIG: 'the file is larger than the file system or the process limit allows',
  EIO: 'the disk reported an error',
  EISDIR: 'it is a directory',
  ELOOP: 'its symbolic links form a loop',
  EMFILE: 'the process has too many open files',
  ENAMETOOLONG: 'the name is too long',
  ENFILE: 'the system has too many open files',
  ENOENT: 'no such file or directory',
  ENOSPC: 'the disk is full',
  ENOTDIR: 'a part of the path is not a directory',
  EPERM: 'the operation is not permitted',
  EROFS: 'the file system is read-only',
};

/** The `ERR_IO` error "Cannot `action` `path`: `reason`". */
export function cannot(
  action: string,
  path: string,
  reason: string,
  options?: { cause: unknown },
): MetalKVError {
  return new MetalKVError('ERR_IO', `Cannot ${action} '${path}': ${reason}`, options);
}

/**
 * Runs file-system work. A failed system call becomes `ERR_IO`, with the system's error as its
 * `cause`. Anything else that is thrown passes through.
 */
export async function withIoErrors<T>(
  action: string,
  path: string,
  work: () => Promise<T>,
): Promise<T> {
  try {
    return await work();
  } catch (error) {
    const { code, syscall } = (error ?? {}) as NodeJS.ErrnoException;
    if (code === undefined || syscall === undefined) throw error;
    const reason = code in CAUSES ? `${CAUSES[code]} (${code})` : messageOf(error);
    throw cannot(action, path, reason, { cause: error });
  }
}
