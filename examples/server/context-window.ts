// What a chat forgets when it outgrows its context.

/**
 * The first eighth always stays: it has the system prompt, and the first tokens, which attention
 * cannot do without. Half of the rest goes at a time, so that the turns in between share a prefix.
 */
export class ContextWindow {
  /** The positions that one shift drops. */
  readonly gap: { start: number; end: number };

  constructor(readonly size: number) {
    const start = Math.floor(size / 8);
    this.gap = { start, end: start + Math.ceil((size - start) / 2) };
  }

  /** What is left of `tokens` after as many shifts as it takes for them to fit. */
  fit(tokens: number[]): number[] {
    const dropped = this.gap.end - this.gap.start;
    const shifts = Math.max(0, Math.ceil((tokens.length - this.size) / dropped));
    return tokens.toSpliced(this.gap.start, shifts * dropped);
  }
}
