// Where a prompt's state lies in a store. See docs/formats.md.

import { createHash } from 'node:crypto';
import type { LayerSpec } from '../../sequence/spec';
import { type Parcel, parcelsOf, type PlaneRange, planeRangesOf } from '../../sequence/transfer';
import type { Prompt } from '../prompt';
import { STORE_VERSION } from './entry';

export const CHUNK_TOKENS = 64;
const PART_BYTES = 4 * 2 ** 20;

/** The chunk that has the last token of a prefix. */
export const lastChunkOf = (length: number): number => Math.floor((length - 1) / CHUNK_TOKENS);

/** One entry's share of a chunk or checkpoint. */
export interface Part extends Parcel {
  readonly key: string;
}

/**
 * The keys of one prompt. A prefix is named by the SHA-256 of its last chunk's tokens after the name
 * of all chunks before. A chunk or checkpoint counts as present once its part 0 is.
 */
export class Addresses {
  readonly tokens: Uint32Array;
  readonly needsCheckpoints: boolean;
  /** The names of the prefixes of 0, 1, 2, … whole chunks, as far as they have been needed. */
  private readonly chain: Buffer[];

  constructor(
    private readonly specs: readonly LayerSpec[],
    geometry: string,
    { namespace, salt, tokens }: Prompt,
  ) {
    const identity = JSON.stringify(['metal-kv', STORE_VERSION, namespace, geometry, salt ?? null]);
    this.chain = [createHash('sha256').update(identity).digest()];
    this.tokens = tokens;
    this.needsCheckpoints = specs.some(({ retention }) => retention.needsCheckpoints);
  }

  /** The prompt's own tokens of a chunk. The last chunk may be short. */
  tokensOf(chunk: number): Uint32Array {
    return this.tokens.subarray(chunk * CHUNK_TOKENS, (chunk + 1) * CHUNK_TOKENS);
  }

  /** Of a chunk with those tokens, after this prompt's earlier chunks. */
  chunkKey(chunk: number, tokens = this.tokensOf(chunk)): string {
    return `${this.nameOf(chunk, tokens)}-chunk-0`;
  }

  /** The full-attention layers' tokens. Without such layers it is one empty part. */
  chunkParts(chunk: number, tokens = this.tokensOf(chunk)): Part[] {
    const range = { start: chunk * CHUNK_TOKENS, end: chunk * CHUNK_TOKENS + tokens.length };
    const ranges = this.specs.flatMap((spec, layer) =>
      spec.retention.needsCheckpoints ? [] : planeRangesOf(spec, layer, [[range]]),
    );
    return partsOf(`${this.nameOf(chunk, tokens)}-chunk`, ranges);
  }

  checkpointKey(position: number): string {
    return `${this.nameAt(position)}-state-0`;
  }

  /** The windows and recurrent states at a position. */
  checkpointParts(position: number): Part[] {
    const ranges = this.specs.flatMap((spec, layer) =>
      spec.retention.needsCheckpoints
        ? planeRangesOf(spec, layer, [spec.retention.neededAt(position)])
        : [],
    );
    return partsOf(`${this.nameAt(position)}-state`, ranges);
  }

  /** Lists the tokens that stored prompts have in that chunk, after the same earlier ones. */
  branchesKey(chunk: number): string {
    return `${this.nameBefore(chunk).toString('hex')}-branches`;
  }

  /** Present if one of those prompts has a checkpoint within that chunk. */
  markKey(chunk: number): string {
    return `${this.nameBefore(chunk).toString('hex')}-mark`;
  }

  private nameBefore(chunk: number): Buffer {
    const { chain } = this;
    for (let last = chain.length - 1; last < chunk; last++) {
      chain.push(link(chain[last], this.tokensOf(last)));
    }
    return chain[chunk];
  }

  private nameOf(chunk: number, tokens: Uint32Array): string {
    return link(this.nameBefore(chunk), tokens).toString('hex');
  }

  private nameAt(position: number): string {
    const chunk = lastChunkOf(position);
    return this.nameOf(chunk, this.tokens.subarray(chunk * CHUNK_TOKENS, position));
  }
}

function link(before: Buffer, tokens: Uint32Array): Buffer {
  return createHash('sha256').update(before).update(tokens).digest();
}

function partsOf(stem: string, ranges: readonly PlaneRange[]): Part[] {
  const parcels =
    ranges.length > 0 ? [...parcelsOf(ranges, PART_BYTES)] : [{ ranges: [], bytes: 0 }];
  return parcels.map((batch, index) => ({ ...batch, key: `${stem}-${index}` }));
}

/** The parts' keys for `touch`. Part 0 is last, so that what is partly evicted counts as absent. */
export const keysOf = (parts: readonly Part[]): string[] => parts.map(({ key }) => key).reverse();
