// Where a prompt's state lies in a store. See docs/formats.md.

import { createHash } from 'node:crypto';
import type { LayerSpec } from '../../sequence/spec';
import { type Parcel, parcelsOf, type PlaneRange, planeRangesOf } from '../../sequence/transfer';
import type { Medium, Passage } from '../passage';
import type { Prompt } from '../prompt';
import type { Scheme } from '../scheme';

export const CHUNK_TOKENS = 64;
const PART_BYTES = 4 * 2 ** 20;

/** The chunk that has the last token of a prefix. */
export const lastChunkOf = (length: number): number => Math.floor((length - 1) / CHUNK_TOKENS);

/** What holds a layer's tokens. It is a part of the keys. */
type EntryKind = 'chunk' | 'state' | 'exact';

function entryKindOf({ retention }: LayerSpec): EntryKind {
  return retention.needsCheckpoints ? 'state' : retention.forgets ? 'exact' : 'chunk';
}

/** One entry's share of a chunk or checkpoint. */
export interface Part extends Readonly<Parcel> {
  readonly key: string;
}

/** The places of one prompt's chunks, in one scheme. */
export class Addresses {
  /** As much of the prompt as the scheme reaches. */
  readonly passage: Passage;
  /** As far as they have been needed. */
  private readonly places: Place[];

  constructor(
    readonly scheme: Scheme,
    { namespace, salt, passage }: Prompt,
    length = passage.end,
  ) {
    const { bare, reach } = scheme;
    this.passage = passage.slice(0, Math.min(length, reach));
    const model = [namespace, bare.geometry, salt ?? null];
    const identity =
      reach === Infinity ? ['metal-kv', 1, ...model] : ['metal-kv', 2, ...model, reach];
    const name = createHash('sha256').update(JSON.stringify(identity)).digest();
    this.places = [new Place(new Packing(scheme), name, this.passage.slice(0, CHUNK_TOKENS))];
  }

  at(chunk: number): Place {
    const { places, passage } = this;
    while (places.length <= chunk) {
      const start = places.length * CHUNK_TOKENS;
      const last = places[places.length - 1];
      places.push(last.after(last.own, passage.slice(start, start + CHUNK_TOKENS)));
    }
    return places[chunk];
  }

  /** The place of the last token before `position`, and the prompt's passage there up to it. */
  endingAt(position: number): { place: Place; ending: Passage } {
    const place = this.at(lastChunkOf(position));
    return { place, ending: place.own.slice(place.own.start, position) };
  }
}

/**
 * Where the chunks lie that follow one prefix of whole chunks. Each is named by a hash of its passage
 * after the name of that prefix. A chunk or checkpoint counts as present once its part 0 is.
 */
export class Place {
  constructor(
    private readonly packing: Packing,
    private readonly name: Buffer,
    /** What the prompt has here. It may be short of a chunk, or empty. */
    readonly own: Passage,
  ) {}

  /** Lists the passages that stored prompts have here. */
  get branchesKey(): string {
    return `${this.name.toString('hex')}-branches`;
  }

  /** The lists of the passages that have fallen off that one. */
  get archiveKeys(): string[] {
    return Array.from('0123456789abcdef', (digit) => `${this.branchesKey}-${digit}`);
  }

  /** The one of those that `chunk` belongs in. */
  archiveKeyOf(chunk: Passage): string {
    return `${this.branchesKey}-${this.chunkKey(chunk)[0]}`;
  }

  /** Present if one of those prompts has a checkpoint here. */
  get markKey(): string {
    return `${this.name.toString('hex')}-mark`;
  }

  /** The place after a whole `chunk`, where the prompt goes on with `own`. */
  after(chunk: Passage, own: Passage): Place {
    return new Place(this.packing, this.nameOf(chunk), own);
  }

  chunkKey(chunk: Passage): string {
    return `${this.stemOf(chunk, 'chunk')}-0`;
  }

  /** Its ranges. If the scheme has none, it is one empty part. */
  chunkParts(chunk: Passage): Part[] {
    const stem = this.stemOf(chunk, 'chunk');
    return this.packing.ofChunk(chunk.tokens.length).map(({ ranges, bytes }, index) => ({
      key: `${stem}-${index}`,
      bytes,
      // Most parts of a long prompt are only asked about, and never moved.
      get ranges() {
        return ranges.map((range) => shifted(range, chunk.start));
      },
    }));
  }

  /** Of the checkpoint at the end of `ending`. */
  checkpointKey(ending: Passage): string {
    return `${this.stemOf(ending, 'state')}-0`;
  }

  checkpointParts(ending: Passage): Part[] {
    return this.partsAt(ending, 'state');
  }

  /** Of the exact copies that end with `ending`. */
  exactKey(ending: Passage): string {
    return `${this.stemOf(ending, 'exact')}-0`;
  }

  exactParts(ending: Passage): Part[] {
    return this.partsAt(ending, 'exact');
  }

  private partsAt(ending: Passage, kind: EntryKind): Part[] {
    const stem = this.stemOf(ending, kind);
    const parcels = this.packing.pack(kind, ending.end);
    return parcels.map((parcel, index) => ({ ...parcel, key: `${stem}-${index}` }));
  }

  private stemOf(passage: Passage, kind: EntryKind): string {
    return `${this.nameOf(passage).toString('hex')}-${kind}`;
  }

  private nameOf({ tokens, media }: Passage): Buffer {
    const hash = createHash('sha256').update(this.name).update(tokens);
    for (const medium of media) hash.update(wordsOf(medium));
    // This byte makes the length odd, so that no tokens can pass for media.
    if (media.length > 0) hash.update(Uint8Array.of(media.length));
    return hash.digest();
  }
}

export const MEDIUM_WORDS = 10;

/** Its start, its end and its digest. */
export function wordsOf({ start, end, digest }: Medium): Uint32Array {
  const words = new Uint32Array(MEDIUM_WORDS);
  words.set([start, end]);
  Buffer.from(words.buffer, 8).write(digest, 'hex');
  return words;
}

export function mediumOf(words: Uint32Array): Medium {
  const digest = Buffer.from(words.slice(2).buffer).toString('hex');
  return { start: words[0], end: words[1], digest };
}

/** How a scheme's layers are cut into parts. */
class Packing {
  private readonly chunks = new Map<number, Parcel[]>();

  constructor(private readonly scheme: Scheme) {}

  /** For a chunk of that many tokens at position 0. */
  ofChunk(tokens: number): Parcel[] {
    const parcels = this.chunks.get(tokens) ?? this.pack('chunk', tokens);
    this.chunks.set(tokens, parcels);
    return parcels;
  }

  /** What the layers of that kind need in order to go on from `length`. */
  pack(kind: EntryKind, length: number): Parcel[] {
    const ranges = this.scheme.bare.layers.flatMap(({ spec }, layer) =>
      entryKindOf(spec) === kind
        ? planeRangesOf(spec, layer, [spec.retention.neededAt(length)])
        : [],
    );
    return ranges.length > 0 ? [...parcelsOf(ranges, PART_BYTES)] : [{ ranges: [], bytes: 0 }];
  }
}

function shifted(range: PlaneRange, by: number): PlaneRange {
  return { ...range, start: range.start + by, end: range.end + by };
}

/** The parts' keys for `touch`. Part 0 is last, so that what is partly evicted counts as absent. */
export const keysOf = (parts: readonly Part[]): string[] => parts.map(({ key }) => key).reverse();
