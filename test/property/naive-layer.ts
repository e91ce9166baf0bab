// The contract, said in the plainest way: a row is an array of tokens, with holes where they are gone.

export class NaiveLayer {
  /** Each row is `{ tokens, chunk }`. `chunk` has what a paged ring keeps only for its last chunk. */
  rows = [];

  constructor(kind) {
    const { chunkSize, window = chunkSize ?? Infinity, sinks = 0, rewindSlack = 0 } = kind.options;
    this.kind = kind;
    this.recurrent = kind.name === 'recurrent';
    this.window = this.recurrent ? 1 : window;
    this.sinks = sinks;
    this.slack = rewindSlack;
    this.chunkSize = chunkSize;
    this.contiguous = kind.options.contiguous ?? false;
    this.exactTokens = Math.min(kind.options.exactTokens ?? 0, this.window);
  }

  get windowed() {
    return this.window !== Infinity;
  }

  static copyRow = ({ tokens, chunk }) => ({ tokens: tokens.slice(), chunk: chunk.slice() });
  static newRow = (tokens = []) => ({ tokens, chunk: [] });

  withRows(rows) {
    return Object.assign(new NaiveLayer(this.kind), { rows: rows.map(NaiveLayer.copyRow) });
  }

  /** The positions that queries from `first` to `last` see. */
  seenBy(first, last) {
    const all = Array.from({ length: last + 1 }, (_, position) => position);
    const start = this.chunkSize ? first - (first % this.chunkSize) : first - this.window + 1;
    return all.filter((position) => position < this.sinks || position >= start);
  }

  /** The positions that a row needs in order to go on from `length`. */
  neededAt(length) {
    return this.seenBy(length - 1, length - 1);
  }

  canResume(tokens, length) {
    if (length < 0 || length > tokens.length) return false;
    return this.neededAt(length).every((position) => tokens[position]);
  }

  forget(row) {
    const oldest = row.tokens.length - this.window - this.slack;
    for (let position = this.sinks; position < oldest; position++) row.tokens[position] = undefined;
  }

  append(row, tokens, inRound) {
    if (tokens.length === 0) return;
    const first = row.tokens.length;
    row.tokens.push(...tokens);
    const chunk = [];
    if (!this.contiguous) {
      for (let at = Math.max(0, first - this.window + 1); at < row.tokens.length; at++) {
        chunk[at] = row.tokens[at];
      }
    }
    row.chunk = chunk;
    if (!inRound || this.contiguous) this.forget(row);
  }

  rewind(row, length) {
    row.tokens.length = length;
    row.chunk = [];
  }

  /** A row's tokens once `[start, end)` is cut out and `turn` has moved the rest; null if refused. */
  discarded({ tokens }, start, end, turn) {
    const later = tokens.slice(end).map((token) => token && turn(token));
    const kept = [...tokens.slice(0, start), ...later];
    // Only the tokens that lead up to the end without a hole stay.
    const hole = kept.findLastIndex((token) => !token);
    if (hole >= this.sinks) kept.fill(undefined, this.sinks, hole);
    return this.canResume(kept, kept.length) ? kept : null;
  }

  /** The tokens at those positions, or null if one is gone. */
  read(row, positions) {
    const tokens = positions.map((position) => row.tokens[position] ?? row.chunk[position]);
    return tokens.every(Boolean) ? tokens : null;
  }

  /** What a snapshot of `[start, end)` has of a row; null if the window at `end` is not there. */
  capture(tokens, start, end) {
    const kept = new Array(end).fill(undefined);
    const positions = this.neededAt(end).filter((position) => this.windowed || position >= start);
    for (const position of positions) kept[position] = tokens[position];
    return positions.every((position) => kept[position]) ? kept : null;
  }

  /** The row's tokens after a restore, or null if it cannot be done. */
  restored(saved, start, target) {
    const own = this.rows[0]?.tokens ?? [];
    if (!saved) return null;
    if (this.windowed && this.canResume(saved, target)) return saved.slice(0, target);
    if (this.recurrent || own.length < start) return null;
    const tokens = saved.slice(0, target);
    for (const at of this.neededAt(target)) if (at < start) tokens[at] ??= own[at];
    return this.canResume(tokens, target) ? tokens : null;
  }
}
