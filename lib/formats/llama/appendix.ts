// What newer servers append to a slot's state: checkpoints, and then a draft model's state. Each
// holds states of its own, as they are taken from memory. See server-context.cpp.

import { type ByteRange, encodeWords, viewOf } from './bytes';
import { CHUNK_BYTES, type Source, startsWith, type Steps } from './steps';

/** "SCKP" and "SDFT", each with its version. */
const CHECKPOINTS_MAGIC = encodeWords([0x504b4353, 1]);
const DRAFT_MAGIC = encodeWords([0x54464453, 1]);
const MAGIC_BYTES = 8;

/** A server keeps 32 by default. */
const MAX_CHECKPOINTS = 256;

/** A checkpoint, or the draft. */
export interface Appendage extends ByteRange {
  /** The length of the prompt at a checkpoint. `null` for the draft. */
  tokens: number | null;
  /** A checkpoint has the model's, the draft model's and the speculator's; the draft the last two. */
  states: ByteRange[];
}

export interface Appendix {
  /** Where it begins. With nothing appended, that is the end of the source. */
  offset: number;
  appendages: Appendage[];
}

/**
 * Nothing says how long the recurrent state before it is. So it is searched for, from `tailOffset`
 * on, and counts only if it reaches exactly to the end.
 */
export function* findAppendix(source: Source, tailOffset: number): Steps<Appendix> {
  const offset = yield* findMagic(source, tailOffset);
  const appendages = yield* new AppendixReader(source, offset).read();
  return appendages ? { offset, appendages } : { offset: source.size, appendages: [] };
}

function* findMagic(source: Source, from: number): Steps<number> {
  for (let at = from; at + MAGIC_BYTES <= source.size; at += CHUNK_BYTES - MAGIC_BYTES) {
    const chunk = yield* source.read(at, Math.min(CHUNK_BYTES, source.size - at));
    const bytes = Buffer.from(chunk.buffer, chunk.byteOffset, chunk.length);
    const found = [CHECKPOINTS_MAGIC, DRAFT_MAGIC].map((magic) => bytes.indexOf(magic));
    const first = Math.min(...found.filter((index) => index >= 0));
    if (first < Infinity) return at + first;
  }
  return source.size;
}

/** A number past the end reads as 0, and leaves `offset` past the end for good. */
class AppendixReader {
  constructor(
    private readonly source: Source,
    private offset: number,
  ) {}

  *read(): Steps<Appendage[] | null> {
    const appendages: Appendage[] = [];
    if (yield* this.skipMagic(CHECKPOINTS_MAGIC)) {
      const count = yield* this.number(4);
      if (count > MAX_CHECKPOINTS) return null;
      while (appendages.length < count) {
        const { offset } = this;
        const tokens = yield* this.number(8);
        this.offset += 8; // Its lowest and highest position.
        appendages.push({ offset, tokens, states: yield* this.states(3), end: this.offset });
      }
    }
    const { offset } = this;
    if (yield* this.skipMagic(DRAFT_MAGIC)) {
      appendages.push({ offset, tokens: null, states: yield* this.states(2), end: this.offset });
    }
    return this.offset === this.source.size ? appendages : null;
  }

  private *skipMagic(magic: Buffer): Steps<boolean> {
    const isThere = yield* startsWith(this.source, this.offset, magic);
    if (isThere) this.offset += magic.length;
    return isThere;
  }

  /** Each follows its size. */
  private *states(count: number): Steps<ByteRange[]> {
    const states: ByteRange[] = [];
    while (states.length < count) {
      const size = yield* this.number(8);
      states.push({ offset: this.offset, end: (this.offset += size) });
    }
    return states;
  }

  private *number(bytes: 4 | 8): Steps<number> {
    this.offset += bytes;
    if (this.offset > this.source.size) return 0;
    const view = viewOf(yield* this.source.read(this.offset - bytes, bytes));
    return bytes === 4 ? view.getUint32(0, true) : Number(view.getBigUint64(0, true));
  }
}
