import { MetalKVError } from '../util/errors';
import type { Context, Resource } from './context';

/** Something that holds device memory until `dispose()`, or the end of its `using` block. */
export abstract class Handle {
  /** @internal */
  readonly context: Context;
  #resource: Resource | undefined;
  readonly #noun: string;

  /** @internal `resource` must not refer to the handle, or neither could ever be collected. */
  constructor(context: Context, noun: string, resource: Resource) {
    this.context = context;
    this.#noun = noun;
    this.#resource = resource;
    context.watch(this, resource);
  }

  /** Whether it, or its device, has been disposed. */
  get disposed(): boolean {
    return !this.#resource || this.context.driver.closed;
  }

  /** Frees its memory. Disposing twice is fine; any other use afterwards throws `ERR_DISPOSED`. */
  dispose(): void {
    const resource = this.#resource;
    this.disown();
    if (!this.context.driver.closed) resource?.release();
  }

  /** `dispose`, for `using`. */
  [Symbol.dispose](): void {
    this.dispose();
  }

  /** @internal Ends the handle without releasing what it holds. */
  disown(): void {
    this.#resource = undefined;
    this.context.unwatch(this);
  }

  /** @internal `name` is the argument that it came as, if it did. */
  assertLive(name?: string): void {
    if (!this.#resource) {
      const given = name ? ` given as ${name}` : '';
      throw new MetalKVError('ERR_DISPOSED', `The ${this.#noun}${given} is disposed`);
    }
    this.context.driver.assertUsable();
  }
}
