/** Turns tokens into pieces of text, each of which is final: whole characters, before any stop. */
export class TextStream {
  /** All that has been given out. */
  text = '';
  /** Whether a stop string has come. */
  stopped = false;
  readonly #tokens: number[] = [];

  constructor(
    private readonly decode: (tokens: number[]) => string,
    private readonly stops: readonly string[],
  ) {}

  /** The text that this token settles, which may be none. */
  push(token: number): string {
    this.#tokens.push(token);
    // The bytes of a character that is not yet whole decode as U+FFFD.
    const text = this.#decoded().replace(/\uFFFD+$/, '');
    return this.#advance(text.slice(0, this.stopped ? undefined : this.#possibleStop(text)));
  }

  /** What was held back. */
  end(): string {
    return this.#tokens.length > 0 ? this.#advance(this.#decoded()) : '';
  }

  #decoded(): string {
    const text = this.decode(this.#tokens);
    const found = this.stops.map((stop) => text.indexOf(stop)).filter((at) => at >= 0);
    this.stopped = found.length > 0;
    return text.slice(0, Math.min(text.length, ...found));
  }

  /** Where the end of `text` could be the beginning of a stop string. */
  #possibleStop(text: string): number {
    let at = this.text.length;
    while (at < text.length && !this.stops.some((stop) => stop.startsWith(text.slice(at)))) at++;
    return at;
  }

  #advance(settled: string): string {
    const piece = settled.slice(this.text.length);
    this.text += piece;
    return piece;
  }
}
