import { CHECKPOINTS, EXPECT, type PrefixCache, SHARE } from '../../prefix/prefix-cache';
import type { PrefixMatch, PromptOptions } from '../../prefix/prompt';
import type { Profile } from './profile';
import { StateCache } from './state-cache';
import { StateFile } from './state-file';

/** The states of one model and salt in a `PrefixCache`, put in and taken out as files. */
export class Shelf {
  /** Whether a state serves only at its very end, and cannot be cut to a prefix. */
  readonly needsCheckpoints: boolean;
  readonly #options: PromptOptions;

  constructor(
    private readonly prefixes: PrefixCache,
    private readonly profile: Profile,
    salt: string,
  ) {
    this.needsCheckpoints = profile.window !== undefined || profile.tailBytes > 0;
    this.#options = { salt };
  }

  get closed(): boolean {
    return this.prefixes.disposed;
  }

  isSameAs(other: Shelf): boolean {
    return other.prefixes === this.prefixes && other.#options.salt === this.#options.salt;
  }

  /** Makes `prefixes.flush()` wait for `work`, which must not reject. */
  expect(work: Promise<void>): void {
    if (!this.closed) this.prefixes[EXPECT](work);
  }

  async match(tokens: number[]): Promise<PrefixMatch> {
    using cache = this.#newCache();
    const match = await this.prefixes.match(cache.model, asPrompt(tokens), this.#options);
    return { ...match, matched: Math.min(match.matched, tokens.length) };
  }

  /** Where a prefill of `tokens` would best be saved, if saving cost nothing. */
  async checkpoints(tokens: number[], match: PrefixMatch): Promise<number[]> {
    using cache = this.#newCache();
    const ends = await this.prefixes[CHECKPOINTS](
      cache.model,
      asPrompt(tokens),
      this.#options,
      match,
    );
    return ends.map((end) => Math.min(end, tokens.length));
  }

  /** The state of the longest known prefix, if it has more than `least` tokens. */
  async take(tokens: number[], least: number): Promise<StateFile | undefined> {
    using cache = this.#newCache();
    const length = await this.prefixes.restore(cache.model, asPrompt(tokens), this.#options);
    if (length <= least) return undefined;
    return await StateFile.create((file) => cache.writeTo(file, tokens.slice(0, length)));
  }

  /** Reads only the part of the state that is not in memory already. */
  put(file: StateFile): Promise<void> {
    return file.read(async (state) => {
      const tokens = await state.readTokens();
      // A token predictor can leave drafts after the tokens, and a checkpoint cannot be cut back.
      if (this.needsCheckpoints && state.ranges[0].end > tokens.length) return;
      using cache = this.#newCache();
      const known = this.prefixes[SHARE](cache.model, asPrompt(tokens), this.#options);
      if (known < tokens.length) await cache.extend(state, tokens.length);
      await this.prefixes.insert(cache.model, tokens, this.#options);
    });
  }

  #newCache(): StateCache {
    return new StateCache(this.prefixes.device, this.profile);
  }
}

/** A `PrefixCache` never reuses a prompt's last token. With a made-up one, all of `tokens` can be reused. */
function asPrompt(tokens: Iterable<number>): number[] {
  return [...tokens, 0];
}
