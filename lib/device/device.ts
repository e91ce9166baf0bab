import * as check from '../util/check';
import { expected, hasCode, messageOf, MetalKVError } from '../util/errors';
import { type Backend, checkOwn, Context, type ContextOptions } from './context';
import { TENSOR_TYPES, type TensorType } from './dtype';
import { type HostData, hostValues } from './host-data';
import { probe } from './probe';
import { checkLength, checkShape, Tensor } from './tensor';

/** The options of `openDevice`. */
export interface DeviceOptions {
  /** Default: `METAL_KV_BACKEND`, else `'auto'`, which is Metal on Apple Silicon and else the CPU. */
  backend?: 'auto' | Backend;
  /** The most bytes to hold from the system. Default: half of the memory, or of Metal's working set. */
  memoryLimit?: number;
  /** The most threads that the CPU backend keeps busy. Default: one for each core, up to 8. On a Mac only performance cores count. */
  threads?: number;
  /** Tokens in a page. Results never depend on it. Default 32. */
  pageTokens?: number;
}

/** What `Device.memory` reports. */
export interface MemoryUsage {
  /** Each live page and tensor, counted once however many hold it. */
  usedBytes: number;
  /** What is held from the system. No call leaves it above `limitBytes`. */
  reservedBytes: number;
  /** The memory limit. */
  limitBytes: number;
  /** What is free or evictable, and not promised. A call that needs no more than this succeeds. */
  availableBytes: number;
  /** The part of `usedBytes` that only prefixes hold, and that they give up when memory is short. */
  evictableBytes: number;
  /** Pages that `initialize` has set aside, and that no token has used yet. */
  promisedBytes: number;
  /** Live device buffers. */
  buffers: number;
}

/** Running totals since the device was opened. */
export interface DeviceStats {
  /** Bytes moved from one cache page to another. */
  bytesCopied: number;
  /** Kernels and blits; on the CPU, operations. */
  dispatches: number;
  /** Metal command buffers; none on the CPU. */
  commandBuffers: number;
}

const CONTEXT = Symbol('context');
const MIN_MEMORY_LIMIT = 65536;

/** A backend and its memory. It owns every tensor, cache and snapshot that is made on it. */
export class Device {
  /** The backend that was opened. */
  readonly backend: Backend;
  /** The GPU's name, or the CPU's instruction set. */
  readonly name: string;
  readonly #context: Context;

  private constructor(context: Context) {
    this.#context = checkOwn(context, 'Device', 'openDevice()');
    this.backend = context.backend;
    this.name = context.name;
  }

  /** @internal */
  static open(backend: Backend, options: ContextOptions): Device {
    const context = new Context(backend, options);
    try {
      if (backend === 'metal') probe(context);
    } catch (error) {
      context.driver.close();
      throw error;
    }
    return new Device(context);
  }

  /** @internal */
  get [CONTEXT](): Context {
    return this.#context;
  }

  /** Whether it has been disposed. */
  get disposed(): boolean {
    return this.#context.driver.closed;
  }

  /** For `metalkv_get_api` in `metal_kv.h`. */
  get handle(): object {
    return contextOf(this).driver.handle;
  }

  /** Copies `data` to the device. Floats are converted to `dtype`; a `Uint16Array` is raw bits. */
  tensor(data: HostData, shape: readonly number[], dtype?: TensorType): Tensor {
    const sizes = checkShape('shape', shape);
    const values = hostValues('data', data, dtype);
    checkLength('data', values.array.length, sizes);
    return Tensor.upload(contextOf(this), values, sizes);
  }

  /** A tensor over an engine's own memory, from `wrap` in `metal_kv.h`. Nothing is copied. */
  wrap(memory: object, shape: readonly number[], dtype: TensorType = 'f32'): Tensor {
    const sizes = checkShape('shape', shape);
    return Tensor.adopt(contextOf(this), memory, sizes, check.oneOf('dtype', dtype, TENSOR_TYPES));
  }

  /** How much memory it holds. */
  memory(): MemoryUsage {
    const { pool, fixedBuffers } = this.#openContext();
    return {
      usedBytes: pool.usedBytes,
      reservedBytes: pool.reservedBytes,
      limitBytes: pool.options.limitBytes,
      availableBytes: pool.availableBytes,
      evictableBytes: pool.evictableBytes,
      promisedBytes: pool.spareBytes,
      buffers: pool.buffers + fixedBuffers,
    };
  }

  /** How much work it has done. */
  stats(): DeviceStats {
    const { pool, driver } = this.#openContext();
    return { bytesCopied: pool.bytesCopied, ...driver.stats() };
  }

  /** Gives buffers that hold nothing back to the system. Otherwise they are kept for reuse. */
  releaseIdleMemory(): void {
    contextOf(this).pool.releaseAllIdle();
  }

  /** Blocks until all queued work has run. */
  synchronize(): void {
    const { driver, pool } = contextOf(this);
    driver.synchronize();
    pool.sweep();
  }

  /** Resolves when the work that is queued now has run, leaving the event loop free. */
  async finished(): Promise<void> {
    const { driver, pool } = contextOf(this);
    await driver.finished();
    if (!driver.closed) pool.sweep();
  }

  /** Frees all of its memory, which disposes everything that was made on it. */
  dispose(): void {
    this.#context.driver.close();
  }

  /** `dispose`, for `using`. */
  [Symbol.dispose](): void {
    this.dispose();
  }

  /** Unlike `contextOf`, this works after a failure. */
  #openContext(): Context {
    if (this.disposed) this.#context.driver.assertUsable();
    return this.#context;
  }
}

/** The context of a usable device. */
export function contextOf(device: unknown): Context {
  if (!(device instanceof Device)) throw expected('device', 'a Device from openDevice()', device);
  device[CONTEXT].driver.assertUsable();
  return device[CONTEXT];
}

/**
 * Opens Metal or the CPU. Opening Metal compiles the shaders and checks them against known answers;
 * if that fails, `'auto'` warns with the cause and opens the CPU.
 *
 * @example
 * ```ts
 * using device = openDevice({ memoryLimit: 8 * 2 ** 30 });
 * ```
 */
export function openDevice(options?: DeviceOptions): Device {
  const given = check.options('options', options, [
    'backend',
    'memoryLimit',
    'threads',
    'pageTokens',
  ]);
  const { memoryLimit, threads, pageTokens = 32 } = given;
  const choices = ['auto', 'metal', 'cpu'] as const;
  const backend =
    given.backend === undefined
      ? check.oneOf('METAL_KV_BACKEND', process.env.METAL_KV_BACKEND || 'auto', choices)
      : check.oneOf('backend', given.backend, choices);
  const settings = {
    memoryLimit:
      memoryLimit === undefined
        ? undefined
        : check.integer('memoryLimit', memoryLimit, MIN_MEMORY_LIMIT),
    threads: threads === undefined ? undefined : check.integer('threads', threads, 1, 256),
    pageTokens: check.integer('pageTokens', pageTokens, 1, 4096),
  };
  return backend === 'auto' ? openBest(settings) : Device.open(backend, settings);
}

function openBest(options: ContextOptions): Device {
  const onMac = process.platform === 'darwin';
  // The GPUs of Intel Macs are slow or do not share the host's memory.
  if (onMac && process.arch !== 'arm64') return Device.open('cpu', options);
  try {
    return Device.open('metal', options);
  } catch (error) {
    if (!(error instanceof MetalKVError)) throw error;
    const device = Device.open('cpu', options);
    if (onMac || !hasCode(error, 'ERR_UNSUPPORTED')) {
      const message = `Metal is not usable, so metal-kv runs on the CPU: ${messageOf(error)}`;
      process.emitWarning(message, { code: 'METAL_KV_FALLBACK' });
    }
    return device;
  }
}
