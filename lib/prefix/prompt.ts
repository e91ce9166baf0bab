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
