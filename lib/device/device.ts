import * as check from '../util/check';
import { expected, hasCode, messageOf, MetalKVError } from '../util/errors';
import { type Backend, checkOwn, Context, type ContextOptions } from './context';
import { TENSOR_TYPES, type TensorType } from './dtype';
import { type HostData, hostValues } from './host-data';
import { probe } from './probe';
import { checkLength, checkShape, Tensor } from './tensor';

/** The options of `openDevice`. */
export interface DeviceOptions {
  /**
   * Which to open. `'auto'` is Metal on Apple Silicon, and the CPU elsewhere. Default: the
   * environment's `METAL_KV_BACKEND`, or else `'auto'`.
   */
  backend?: 'auto' | Backend | undefined;
  /**
   * The most bytes to take from the system, at least 64 KiB. Default: half of the machine's or the
   * container's memory, and on Metal half of the GPU's working set.
   */
  memoryLimit?: number | undefined;
  /**
   * The most threads that the CPU backend keeps busy. Default: one for each core, up to 8. On a Mac
   * only performance cores count.
   */
  threads?: number | undefined;
  /** The number of tokens in a page. What a cache holds never depends on it. Default 32. */
  pageTokens?: number | undefined;
}

/** What `Device.memory` reports. */
export interface MemoryUsage {
  /** The pages and tensors that are in use, each counted once however many hold it. */
  usedBytes: number;
  /**
   * All that is held from the system: used or free, with the staging memory for inputs and Metal's
   * workspace. No call leaves it above `limitBytes`.
   */
  reservedBytes: number;
  /** The memory limit. */
  limitBytes: number;
  /** What is free or evictable, and not promised. A call that needs no more than this succeeds. */
  availableBytes: number;
  /** The part of `usedBytes` that only prefixes hold, and that they give up when memory is short. */
  evictableBytes: number;
  /** Pages that `initialize` has set aside, and that no token has used yet. */
  promisedBytes: number;
  /** The number of buffers that pages and tensors lie in, and of the device's own. */
  buffers: number;
}

/** Running totals since the device was opened. */
export interface DeviceStats {
  /** Bytes moved from one cache page to another. */
  bytesCopied: number;
  /** On Metal, the kernels and copies that were encoded. On the CPU, the operations that ran. */
  dispatches: number;
  /** Metal command buffers; none on the CPU. */
  commandBuffers: number;
}

const CONTEXT = Symbol('context');
const MIN_MEMORY_LIMIT = 65536;

/**
 * A backend and its memory. `openDevice` makes one. It owns every tensor, cache and snapshot that
 * is made on it. They all belong to the thread that opened it, so each worker opens its own.
 *
 * @example
 * ```ts
 * console.log(device.backend, device.name, device.disposed); // … false
 * ```
 */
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

  /** For an engine's addon, to pass to `metalkv_get_api` in `metal_kv.h`. */
  get handle(): object {
    return contextOf(this).driver.handle;
  }

  /**
   * Copies `data` to the device. Floats are converted to `dtype`, which is by default the array's
   * own type, or `'f32'` for plain numbers. A `Uint16Array` is taken as raw bits, so it needs a
   * `dtype` of `'f16'` or `'bf16'`.
   *
   * @example
   * ```ts
   * using tensor = device.tensor([1, 2, 3, 4], [2, 2], 'f16');
   * console.log(tensor); // Tensor { shape: [ 2, 2 ], dtype: 'f16', size: 4 }
   * ```
   */
  tensor(data: HostData, shape: ArrayLike<number>, dtype?: TensorType): Tensor {
    const sizes = checkShape('shape', shape);
    const values = hostValues('data', data, dtype);
    checkLength('data', values.array.length, sizes);
    return Tensor.upload(contextOf(this), values, sizes);
  }

  /**
   * A tensor over an engine's own memory, without a copy. `memory` is what `wrap` in `metal_kv.h`
   * gave the engine's addon.
   *
   * @example
   * ```js
   * // Needs an engine
   * const device = require('metal-kv').openDevice();
   * const engine = require('./engine.node');
   *
   * const memory = engine.wrap(device.handle, engine.allocate(device.handle, 64), 64);
   * console.log(device.wrap(memory, [4, 4], 'f32').byteLength); // 64
   * ```
   */
  wrap(memory: object, shape: ArrayLike<number>, dtype: TensorType = 'f32'): Tensor {
    const sizes = checkShape('shape', shape);
    return Tensor.adopt(contextOf(this), memory, sizes, check.oneOf('dtype', dtype, TENSOR_TYPES));
  }

  /**
   * How much memory it holds, and how much is left.
   *
   * @example
   * ```ts
   * console.log(device.memory().usedBytes); // 16384
   * ```
   */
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

  /**
   * How much work it has done since it was opened.
   *
   * @example
   * ```ts
   * cache.fork().append(keys, values);
   * console.log(device.stats().bytesCopied); // 5120
   * ```
   */
  stats(): DeviceStats {
    const { pool, driver } = this.#openContext();
    return { bytesCopied: pool.bytesCopied, ...driver.stats() };
  }

  /**
   * Gives buffers that hold nothing back to the system. Otherwise they are kept for reuse.
   *
   * @example
   * ```ts
   * cache.clear();
   * device.releaseIdleMemory();
   * ```
   */
  releaseIdleMemory(): void {
    contextOf(this).pool.releaseAllIdle();
  }

  /**
   * Blocks until all queued work has run. Reading a tensor waits by itself, so this is mostly for
   * timing.
   *
   * @example
   * ```ts
   * cache.append(keys, values);
   * device.synchronize();
   * ```
   */
  synchronize(): void {
    const { driver, pool } = contextOf(this);
    driver.synchronize();
    pool.sweep();
  }

  /**
   * Resolves when the work that is queued now has run, and leaves the event loop free meanwhile.
   *
   * @example
   * ```ts
   * cache.append(keys, values);
   * await device.finished();
   * ```
   */
  async finished(): Promise<void> {
    const { driver, pool } = contextOf(this);
    await driver.finished();
    if (!driver.closed) pool.sweep();
  }

  /**
   * Frees all of its memory, and so disposes everything that was made on it. `using` calls it too.
   *
   * @example
   * ```ts
   * device.dispose();
   * console.log(cache.disposed); // true
   * ```
   */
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
 * Opens Metal or the CPU. Opening Metal compiles the shaders and checks them against known answers.
 * If that fails, `'metal'` throws with the cause, and `'auto'` opens the CPU and emits a process
 * warning with the code `METAL_KV_FALLBACK`.
 *
 * @example
 * ```ts
 * using small = openDevice({ backend: 'cpu', memoryLimit: 2 ** 30 });
 * console.log(small.backend, small.memory().limitBytes); // cpu 1073741824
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
