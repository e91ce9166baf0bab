import { mkdir, open, rename, unlink, utimes } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import * as check from '../../util/check';
import { expected, hasCode } from '../../util/errors';
import { cannot, withIoErrors } from '../../util/io/errors';
import { filePath, withInputFile, writeFully } from '../../util/io/file';
import { temporaryName } from '../../util/io/temporary';
import { findEntry, footprintOf, INCOMING, pathOf, unlessAbsent } from './directory';
import { checkTimeout, type PrefixStore } from './prefix-store';
import { Quota } from './quota';

/** The options of a `DiskStore`. */
export interface DiskStoreOptions {
  /** It is created at the first write. Other files in it are left alone. */
  directory: string | URL;
  /** The most bytes to keep there, with each file rounded up to 4 KiB. */
  maxBytes: number;
  /** The milliseconds after which a file operation counts as failed. Default 10,000. */
  timeout?: number | undefined;
}

/** Above any entry: a token's plane is at most 1 GiB. */
const MAX_ENTRY_BYTES = 2 ** 30 + 4096;
/** Between two times of use, so that the file system keeps them in order. */
const TICK_SECONDS = 1e-5;

/**
 * Keeps the prefixes of a `PrefixCache` in a directory, in files that only the user can read, and
 * removes the least recently used at its limit. Several processes and models can share one.
 *
 * @example
 * ```ts
 * const store = new DiskStore({ directory: 'prefixes', maxBytes: 20 * 2 ** 30 });
 * using stored = new PrefixCache(device, { maxBytes: 2 ** 30, namespace: 'my-model@1', store });
 * await stored.insert(cache, prompt);
 * await stored.flush();
 * console.log(stored.stats().store?.errors, store.timeout); // 0 10000
 * ```
 */
export class DiskStore implements PrefixStore {
  /** As an absolute path. */
  readonly directory: string;
  /** As given to the constructor. */
  readonly maxBytes: number;
  /** As given to the constructor. */
  readonly timeout: number;
  readonly #quota: Quota;
  #lastUse = 0;

  /**
   * A new store touches no file yet. A directory that cannot be used shows in the prefix cache's
   * `stats().store`.
   */
  constructor(options: DiskStoreOptions) {
    const given = check.options('options', options, ['directory', 'maxBytes', 'timeout']);
    const { timeout = 10_000 } = given;
    this.directory = resolve(filePath('directory', given.directory));
    this.maxBytes = check.integer('maxBytes', given.maxBytes);
    this.timeout = checkTimeout('timeout', timeout);
    this.#quota = new Quota(this.directory, this.maxBytes);
  }

  /** Reads an entry's file, into `spare` if that has its size. */
  async get(
    key: string,
    _signal?: AbortSignal,
    spare?: Uint8Array,
  ): Promise<Uint8Array | undefined> {
    const path = pathOf(this.directory, key);
    try {
      return await withInputFile(path, async (file) => {
        if (file.size > MAX_ENTRY_BYTES) throw cannot('read', path, 'it is too large for an entry');
        const value = spare?.length === file.size ? spare : Buffer.allocUnsafeSlow(file.size);
        await file.readInto(value, 0);
        return value;
      });
    } catch (error) {
      if (hasCode((error as Error).cause, 'ENOENT')) return undefined;
      throw error;
    }
  }

  /** Makes room, and then puts the file in place whole. */
  async set(key: string, value: Uint8Array, signal?: AbortSignal): Promise<void> {
    const path = pathOf(this.directory, key);
    const bytes = footprintOf(value.length);
    if (bytes > this.maxBytes) {
      throw expected('an entry', `at most ${this.maxBytes} bytes`, bytes, 'ERR_CAPACITY');
    }
    await withIoErrors('write to', this.directory, () =>
      this.#quota.spend(key, bytes, () => this.#write(path, value), signal),
    );
  }

  /** Whether each entry's file exists. */
  async has(keys: readonly string[]): Promise<boolean[]> {
    const found = await withIoErrors('read', this.directory, () =>
      Promise.all(keys.map((key) => findEntry(this.directory, key))),
    );
    return found.map((entry) => entry !== undefined);
  }

  /** Removes an entry's file. */
  async delete(key: string): Promise<void> {
    const path = pathOf(this.directory, key);
    await withIoErrors('remove', path, () => unlessAbsent(unlink(path)));
  }

  /** Sets the files' modification times, by which all processes order them. */
  async touch(keys: readonly string[]): Promise<void> {
    const paths = keys.map((key) => pathOf(this.directory, key)).reverse();
    // A directory that can only be read still gives hits.
    await Promise.allSettled(paths.map((path) => utimes(path, this.#now(), this.#lastUse)));
  }

  #now(): number {
    this.#lastUse = Math.max(Date.now() / 1000, this.#lastUse + TICK_SECONDS);
    return this.#lastUse;
  }

  /** There is no fsync: a file that a power cut has torn fails its checksum, which is a miss. */
  async #write(path: string, value: Uint8Array): Promise<void> {
    const incoming = join(this.directory, INCOMING);
    const temporary = join(incoming, temporaryName());
    const file = await open(temporary, 'wx', 0o600).catch(async (error) => {
      if (!hasCode(error, 'ENOENT')) throw error;
      await mkdir(incoming, { recursive: true, mode: 0o700 });
      return open(temporary, 'wx', 0o600);
    });
    try {
      try {
        await writeFully(file, value);
        await file.utimes(this.#now(), this.#lastUse);
      } finally {
        await file.close();
      }
      await rename(temporary, path);
    } catch (error) {
      await unlink(temporary).catch(() => {});
      throw error;
    }
  }
}
