// Finds out what a context's states look like, and names all that decides their contents.

import { createHash, subtle } from 'node:crypto';
import { tmpdir } from 'node:os';
import { SIDES, type StateLayout } from '../../formats/llama/layout';
import type { StateReader } from '../../formats/llama/state-reader';
import { hasCode, messageOf, MetalKVError } from '../../util/errors';
import { withInputFile } from '../../util/io/file';
import { overlapped, rotatingBuffers } from '../../util/io/pacing';
import { sweepTemporaryFiles } from '../../util/io/temporary';
import { type PeerModel, type PeerSequence, unsupported } from './peer';
import { StateFile } from './state-file';

/** The same for every state of one context. */
export interface Profile {
  readonly layout: StateLayout;
  /** How many positions the state's second cache keeps, if it has one. */
  readonly window: number | undefined;
  /** The size of a hybrid model's recurrent state, or 0. */
  readonly tailBytes: number;
  /** Equal only for contexts that compute the same state from the same tokens. */
  readonly identity: string;
}

/** Changing these changes every identity, so that no stored prefix would be found again. */
const PROBE_TEXT = 'Seven quiet foxes, 2 old maps and one brass key: what do they all share today?';
const PROBE_TOKENS = 16;
const HASHED_BYTES = 4 * 2 ** 20;

/** A state, with its contents as a hash. */
interface Sample {
  readonly layout: StateLayout;
  readonly tailBytes: number;
  readonly digest: string;
}

/**
 * Evaluates a few tokens in an empty sequence, and leaves it empty. What they give goes into the
 * identity, because the engine does not tell all that matters: not the scales of LoRA adapters, nor
 * which RoPE factors it chose for the context's size.
 */
export async function probe(sequence: PeerSequence): Promise<Profile> {
  const { model } = sequence.context;
  const metadata = model.fileInfo.architectureMetadata;
  if (model.fileInsights.isRecurrent) throw unsupported(model, 'it has no attention layers');
  if (metadata.attention?.causal === false) throw unsupported(model, 'its attention is not causal');
  await sweepTemporaryFiles(tmpdir());

  const [first, ...rest] = model.tokenize(PROBE_TEXT).slice(0, PROBE_TOKENS);
  try {
    const short = await sampleAfter(sequence, [first]);
    const { layout, tailBytes, digest } = await sampleAfter(sequence, rest);
    if (tailBytes !== short.tailBytes) {
      throw unsupported(model, 'its state has a part that grows and is not keys or values');
    }
    const window = windowOf(model, layout);
    // Contexts that differ only in their number of sequences can share.
    const caches = layout.caches.map((cache) => ({ ...cache, streams: undefined }));
    const facts = JSON.stringify(
      [model.llama.llamaCppRelease, metadata, { ...layout, caches }, digest],
      (_, value: unknown) => (typeof value === 'bigint' ? String(value) : value),
    );
    const identity = createHash('sha256').update(facts).digest('hex');
    return { layout, window, tailBytes, identity };
  } finally {
    await sequence.clearHistory();
  }
}

function windowOf(model: PeerModel, { caches }: StateLayout): number | undefined {
  if (caches.length === 1) return undefined;
  const window = model.fileInfo.architectureMetadata.attention?.sliding_window;
  if (caches.length === 2 && window) return window;
  throw unsupported(model, 'its state has a cache that is neither full nor a sliding window');
}

async function sampleAfter(sequence: PeerSequence, tokens: number[]): Promise<Sample> {
  await sequence.evaluateWithoutGeneratingNewTokens(tokens);
  using file = await StateFile.create(({ path }) => sequence.saveStateToFile(path));
  try {
    return await file.read(sampleOf);
  } catch (error) {
    if (!(error instanceof MetalKVError) || hasCode(error, 'ERR_IO')) throw error;
    throw unsupported(sequence.context.model, messageOf(error), error);
  }
}

/** It hashes only rows and recurrent state, since the rest depends on which sequence was saved. */
async function sampleOf(state: StateReader): Promise<Sample> {
  const { layout, ranges, tailBytes } = state;
  const hash = createHash('sha256');
  for (const [cache, { start, end }] of ranges.entries()) {
    for (const side of SIDES) {
      for (const [layer, { rowBytes }] of layout.caches[cache][side].entries()) {
        const rows = new Uint8Array((end - start) * rowBytes);
        await state.readRows({ cache, side, layer, start, end }, rows);
        hash.update(rows);
      }
    }
  }
  const tail = new Uint8Array(tailBytes);
  await state.readTail(tail);
  return { layout, tailBytes, digest: hash.update(tail).digest('hex') };
}

/**
 * A hash of the model's files. A probe cannot stand in for it, as it uses only a few of the
 * embeddings and experts. Pieces are hashed side by side, off the main thread.
 */
export async function hashWeights(model: PeerModel): Promise<string> {
  const hash = createHash('sha256');
  const buffers = rotatingBuffers();
  for (const { path } of model.fileInfo.sourceData) {
    await withInputFile(path, async (file) => {
      const count = Math.ceil(file.size / HASHED_BYTES);
      const offsets = Array.from({ length: count }, (_, i) => i * HASHED_BYTES);
      const digests = overlapped(offsets, async (offset) => {
        const piece = buffers(Math.min(HASHED_BYTES, file.size - offset));
        await file.readInto(piece, offset);
        return subtle.digest('SHA-256', piece);
      });
      for await (const [, digest] of digests) hash.update(new Uint8Array(digest));
    });
  }
  return hash.digest('hex');
}
