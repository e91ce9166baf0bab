import { getHeapStatistics } from 'node:v8';
import { Pool } from '../memory/pool';
import { bufferBelow } from '../memory/slab';
import { MetalKVError } from '../util/errors';
import { usableCores, usableMemory } from '../util/machine';
import { loadAddon, type NativeHandle } from './addon';
import { Driver, fromAddon } from './driver';

/** Where a device keeps its memory and runs its work. */
export type Backend = 'metal' | 'cpu';

export interface ContextOptions {
  memoryLimit: number | undefined;
  threads: number | undefined;
  pageTokens: number;
}

/** Something that holds device memory. Releasing it twice is not allowed. */
export interface Resource {
  release(): void;
}

const KiB = 1024;
const MiB = 1024 * KiB;

const MAX_DEFAULT_THREADS = 8;

/** What the objects behind a page take of JavaScript's heap, with as much again for the program. */
const HEAP_BYTES_PER_PAGE = 512;

// Metal binds slabs one by one, so it pays to have few. The CPU does not care, and wastes less.
const TUNING = {
  metal: { stagingBytes: 8 * MiB, minSlabBytes: 16 * MiB, growth: 1 / 4 },
  cpu: { stagingBytes: 2 * MiB, minSlabBytes: 2 * MiB, growth: 1 / 32 },
};

/** The first argument of a constructor that is private, which JavaScript can call all the same. */
export function checkOwn(context: Context, name: string, maker: string): Context {
  if (context instanceof Context) return context;
  throw new MetalKVError('ERR_INVALID_ARGUMENT', `A ${name} is not made with new; use ${maker}`);
}

/** What a device shares with its tensors, caches and snapshots. They keep it alive. */
export class Context {
  readonly name: string;
  readonly driver: Driver;
  readonly pool: Pool;
  readonly pageTokens: number;
  /** Buffers outside the pool: the backend's workspace, and staging for host inputs. */
  readonly fixedBuffers: number;
  /** The most bytes of host inputs that one operation other than a write can take. */
  readonly stagingCapacity: number;
  private readonly forgotten = new FinalizationRegistry<Resource>((resource) => {
    if (!this.driver.closed) resource.release();
  });

  constructor(
    readonly backend: Backend,
    { memoryLimit, threads, pageTokens }: ContextOptions,
  ) {
    const addon = loadAddon();
    const cores = addon.performanceCores || usableCores();
    const tuning = TUNING[backend];
    const hostLimit = Math.floor(usableMemory() / 2);
    const share = (most: number, divisor: number): number =>
      Math.max(16 * KiB, bufferBelow(Math.min(most, (memoryLimit ?? hostLimit) / divisor)));
    const stagingBytes = share(tuning.stagingBytes, 64);
    let handle: NativeHandle;
    try {
      handle = addon.open(
        backend,
        threads ?? Math.min(cores, MAX_DEFAULT_THREADS),
        share(32 * MiB, 16),
        stagingBytes,
      );
    } catch (error) {
      throw fromAddon(error);
    }
    const info = addon.describe(handle);
    this.name = info.name;
    this.driver = new Driver(addon, handle);
    this.pageTokens = pageTokens;
    this.fixedBuffers = info.workspaceBuffers + 1;
    this.stagingCapacity = stagingBytes / 2;
    this.pool = new Pool(this.driver, {
      limitBytes: memoryLimit ?? (Math.floor(info.workingSetBytes / 2) || hostLimit),
      fixedBytes: info.workspaceBytes + stagingBytes,
      maxBufferBytes: bufferBelow(Math.min(info.maxBufferBytes, Number.MAX_SAFE_INTEGER)),
      maxBlocks: Math.floor(getHeapStatistics().heap_size_limit / HEAP_BYTES_PER_PAGE),
      minSlabBytes: share(tuning.minSlabBytes, 32),
      growth: tuning.growth,
      headroom: info.workingSetBytes > 0 ? () => addon.headroom(handle) : undefined,
    });
  }

  /** The safety net: releases `resource` if `handle` is collected without being disposed. */
  watch(handle: object, resource: Resource): void {
    this.forgotten.register(handle, resource, handle);
  }

  /** For a handle that is disposed, or that has passed its resource on. */
  unwatch(handle: object): void {
    this.forgotten.unregister(handle);
  }

  /** Throws unless `other`, the context of the argument `name`, is this one. */
  assertSame(name: string, other: Context): void {
    if (other === this) return;
    throw new MetalKVError(
      'ERR_INCOMPATIBLE',
      `Expected ${name} to be on this device (${this.name}), but it belongs to another (${other.name})`,
    );
  }
}
