import { inspect, type InspectOptions } from 'node:util';
import { MetalKVError } from '../util/errors';
import type { Context, Resource } from './context';

/**
 * @internal What a handle hides is in private fields, and other modules reach it through symbols
 * like this one. So users neither print it nor overwrite it, whatever their subclasses are named.
 */
export const LIFETIME = Symbol('lifetime');
/** @internal */
export const SUMMARY = Symbol('summary');

/**
 * Watching a handle for its collection costs more than a small attention does, and most are disposed
 * at once. So new ones wait here, and only those that are still live a moment later are watched.
 */
const unwatched: Lifetime[] = [];
const MAX_UNWATCHED = 256;
let watching: Promise<void> | undefined;

/** @internal Owns a handle's resource, and releases it if the handle is collected undisposed. */
export class Lifetime {
  #resource: Resource | undefined;
  #isWatched = false;

  /** `resource` must not refer to the handle, or neither could ever be collected. */
  constructor(
    readonly context: Context,
    private readonly noun: string,
    resource: Resource,
    /** The lifetimes of a model's layers, without which it cannot be used. */
    private readonly layers: readonly Lifetime[] = [],
  ) {
    this.#resource = resource;
    if (unwatched.push(this) > MAX_UNWATCHED) Lifetime.#watchAll();
    watching ??= Promise.resolve().then(() => {
      watching = undefined;
      Lifetime.#watchAll();
    });
  }

  static #watchAll(): void {
    for (const lifetime of unwatched.splice(0)) {
      if (!lifetime.#resource) continue;
      lifetime.#isWatched = true;
      lifetime.context.watch(lifetime, lifetime.#resource);
    }
  }

  get ended(): boolean {
    return !this.#resource || this.context.driver.closed;
  }

  end(): void {
    const resource = this.#resource;
    this.disown();
    if (!this.context.driver.closed) resource?.release();
  }

  /** Ends it without releasing what it holds. */
  disown(): void {
    this.#resource = undefined;
    if (this.#isWatched) this.context.unwatch(this);
    else if (unwatched[unwatched.length - 1] === this) unwatched.pop();
  }

  /** `name` is the argument that the handle came as, if it did. */
  assertLive(name?: string): void {
    if (!this.#resource) {
      const given = name ? ` given as ${name}` : '';
      throw new MetalKVError('ERR_DISPOSED', `The ${this.noun}${given} is disposed`);
    }
    this.context.driver.assertUsable();
    for (const layer of this.layers) layer.assertLive('a layer of the model');
  }
}

/**
 * The base class of all that holds device memory: tensors, caches, steps, snapshots and prefix
 * caches. Call `dispose()`, or declare it with `using`. Garbage collection frees a forgotten one
 * too, but late, since it does not know how large they are.
 *
 * @example
 * ```ts
 * const branch = cache.fork();
 * console.log(branch instanceof Handle, branch.disposed); // true false
 * ```
 */
export abstract class Handle {
  readonly #lifetime: Lifetime;

  /** @internal */
  constructor(lifetime: Lifetime) {
    if (!(lifetime instanceof Lifetime)) throw baseClassError(new.target.name);
    this.#lifetime = lifetime;
  }

  /** @internal */
  get [LIFETIME](): Lifetime {
    return this.#lifetime;
  }

  /** @internal The properties that `console.log` shows. */
  get [SUMMARY](): object {
    return { ...this };
  }

  /** @internal */
  [inspect.custom](depth: number | null, options: InspectOptions): string {
    const { name } = this.constructor;
    if (depth !== null && depth < 0) return `[${name}]`;
    const summary = this.disposed ? { disposed: true } : this[SUMMARY];
    return `${name} ${inspect(summary, { ...options, depth: 1, breakLength: Infinity })}`;
  }

  /** Whether it, or its device, has been disposed. */
  get disposed(): boolean {
    return this.#lifetime.ended;
  }

  /**
   * Frees its memory. Disposing twice is fine, and any other use afterwards throws `ERR_DISPOSED`.
   *
   * @example
   * ```ts
   * cache.dispose();
   * console.log(cache.disposed, device.memory().usedBytes); // true 0
   * ```
   */
  dispose(): void {
    this.#lifetime.end();
  }

  /** `dispose`, for `using`. */
  [Symbol.dispose](): void {
    this.dispose();
  }
}

/** @internal For `new` of an abstract class, which only TypeScript refuses by itself. */
export function baseClassError(name: string): MetalKVError {
  const message = `${name} cannot be made with new; use a class such as KVCache or ModelCache`;
  return new MetalKVError('ERR_INVALID_ARGUMENT', message);
}

/** @internal Throws unless the handle can be used. `name` is the argument that it came as. */
export function assertLive(handle: Handle, name?: string): void {
  handle[LIFETIME].assertLive(name);
}
