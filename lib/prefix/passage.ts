import type { Range } from '../memory/page';
import { firstWhere } from '../util/numbers';

/** Positions that stand for an image or a sound. */
export interface Medium {
  readonly start: number;
  readonly end: number;
  /** The SHA-256 of its id and its tokens, in hexadecimal. */
  readonly digest: string;
}

/** What a prompt says from one position to another: its tokens, and the media that begin there. */
export class Passage {
  readonly end: number;

  constructor(
    readonly start: number,
    readonly tokens: Uint32Array,
    /** In order. The last may reach past the passage's end. */
    readonly media: readonly Medium[] = [],
  ) {
    this.end = start + tokens.length;
  }

  /** What it has of `[start, end)`. The tokens are not copied. */
  slice(start: number, end: number): Passage {
    const tokens = this.tokens.subarray(start - this.start, end - this.start);
    return new Passage(
      start,
      tokens,
      this.media.slice(this.mediumFrom(start), this.mediumFrom(end)),
    );
  }

  /** With tokens of its own, so that it does not keep a longer passage's alive. */
  copy(): Passage {
    return new Passage(this.start, this.tokens.slice(), this.media);
  }

  /** Equal for two passages if, and only if, they agree at that position. */
  labelAt(position: number): number | string {
    const medium = this.media.at(this.mediumFrom(position));
    return medium?.start === position ? medium.digest : this.tokens[position - this.start];
  }

  /** The position up to which it agrees with `other`, which must not start later than it does. */
  sharedEnd(other: Passage): number {
    const { start, tokens, media } = this;
    const theirs = other.tokens;
    const shift = start - other.start;
    const most = Math.min(tokens.length, theirs.length - shift);
    let same = 0;
    while (same < most && tokens[same] === theirs[shift + same]) same++;

    const end = start + same;
    for (let i = 0, j = other.mediumFrom(start); ; i++, j++) {
      const [a, b] = [media.at(i), other.media.at(j)];
      const next = Math.min(a?.start ?? end, b?.start ?? end, end);
      if (next === end || a?.start !== b?.start || a?.digest !== b?.digest) return next;
    }
  }

  /** `position`, or the start of the medium that it would cut in two. */
  outsideMedia(position: number): number {
    const before = this.mediumFrom(position) - 1;
    return before >= 0 && this.media[before].end > position ? this.media[before].start : position;
  }

  /** Whether all of a range lies in one medium. */
  hasMediumOver({ start, end }: Range): boolean {
    const index = this.mediumFrom(start + 1) - 1;
    return index >= 0 && this.media[index].end >= end;
  }

  /** The index of the first medium that begins at `position` or later. */
  private mediumFrom(position: number): number {
    return firstWhere(this.media, ({ start }) => start >= position);
  }
}
