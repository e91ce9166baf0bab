import type { Cache } from '../caches/cache';
import type { Image } from '../sequence/image';
import type { StoreStats } from './stores/prefix-store';

/** @internal A prompt, with all that must be equal for two prompts to share state besides the geometry. */
export interface Prompt {
  readonly namespace: string;
  readonly salt: string | undefined;
  readonly tokens: Uint32Array;
}

/** How much of a prompt is known. */
export interface PrefixMatch {
  /** How many leading tokens equal those of a stored prompt. */
  matched: number;
  /** How many of them `restore` would reuse. */
  reusable: number;
}

/** @internal What lies behind a `PrefixCache`. No method fails: trouble is a counted miss. */
export interface Tier {
  /** `reusable` is at most `limit`. `cache` only gives the geometry. */
  match(cache: Cache, prompt: Prompt, limit: number): Promise<PrefixMatch>;

  /**
   * A one-row image, which the caller then owns, from `have` or earlier up to the longest usable
   * prefix of at most `limit` tokens. Undefined if that is no longer than `have`.
   */
  load(cache: Cache, prompt: Prompt, have: number, limit: number): Promise<Image | undefined>;

  /** Takes over an image of the whole prompt, from 0, and writes it in the background. */
  save(image: Image, prompt: Prompt): void;

  /** Resolves when all that `save` has taken is written or dropped. */
  flush(): Promise<void>;

  stats(): StoreStats;

  /** Releases the images that wait to be written. */
  release(): void;
}
