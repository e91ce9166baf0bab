// MLX keeps each head's tokens together, and codes apart from scales; a page keeps whole tokens.

import { bytesOf, type Plane } from '../../device/dtype';
import { type Parcel, parcelsOf } from '../../sequence/transfer';
import type { TensorEntry } from '../safetensors';
import type { Run } from './rows';

const BATCH_BYTES = 2 ** 20;

/** One head's share of some tokens in one tensor. */
export interface Strip {
  /** In the file. */
  readonly offset: number;
  readonly bytes: number;
  /** Where each of the 16-bit words of a token's share lies in the token; undefined if it is all. */
  readonly words: Uint32Array | undefined;
}

/** Tokens of one row and plane, and where they lie in the file. */
export interface FileParcel extends Parcel {
  readonly strips: readonly Strip[];
}

/** The parcels of `runs`, in one row of one plane of a layer. */
export function* fileParcelsOf(
  at: { layer: number; row: number; plane: number },
  plane: Plane,
  tensors: readonly TensorEntry[],
  runs: readonly Run[],
): Generator<FileParcel> {
  if (runs.length === 0) return;
  const { heads, tokenBytes } = plane;
  const shares = sharesOf(plane, tensors);
  for (const { start, end, slot } of runs) {
    for (const batch of parcelsOf([{ ...at, tokenBytes, start, end }], BATCH_BYTES)) {
      const [range] = batch.ranges;
      const strips = shares.map(({ tensor, head, bytes, words }) => {
        const headStart = (tensor.bytes / tensor.shape[0] / heads) * (at.row * heads + head);
        const offset = tensor.offset + headStart + (slot + range.start - start) * bytes;
        return { offset, bytes: (range.end - range.start) * bytes, words };
      });
      yield { ...batch, strips };
    }
  }
}

interface Share extends Pick<Strip, 'bytes' | 'words'> {
  readonly tensor: TensorEntry;
  readonly head: number;
}

/** What each head of each tensor has of one token. */
function sharesOf(plane: Plane, tensors: readonly TensorEntry[]): Share[] {
  const { heads, dim, groupSize, tokenBytes } = plane;
  if (heads === 1 && tensors.length === 1) {
    return [{ tensor: tensors[0], head: 0, bytes: tokenBytes, words: undefined }];
  }
  const scaleWords = bytesOf(plane.scaleDtype) / 2;
  const groupWords = tensors.length > 1 ? (dim / groupSize) * scaleWords : 0;
  const valueWords = tokenBytes / 2 / heads - 2 * groupWords;
  const wordOf = (part: number, head: number, word: number): number => {
    if (part === 0) return head * valueWords + word;
    // After all codes come the groups, each a scale (part 1) and a bias (part 2).
    const group = Math.floor((head * groupWords + word) / scaleWords);
    return heads * valueWords + (2 * group + part - 1) * scaleWords + (word % scaleWords);
  };
  return tensors.flatMap((tensor, part) =>
    Array.from({ length: heads }, (_, head) => {
      const length = part === 0 ? valueWords : groupWords;
      const words = Uint32Array.from({ length }, (_, word) => wordOf(part, head, word));
      return { tensor, head, bytes: 2 * length, words };
    }),
  );
}

const wordsIn = ({ buffer, byteOffset, length }: Uint8Array): Uint16Array =>
  new Uint16Array(buffer, byteOffset, length / 2);

/** Puts a strip's bytes in their places in whole tokens, unless it is those itself. */
export function weave(
  bytes: Uint8Array,
  { words }: Strip,
  { ranges }: FileParcel,
  tokens: Uint8Array,
): void {
  if (!words) return;
  const stride = ranges[0].tokenBytes / 2;
  const [from, to] = [wordsIn(bytes), wordsIn(tokens)];
  for (let read = 0, token = 0; read < from.length; token += stride) {
    for (let word = 0; word < words.length; word++) to[token + words[word]] = from[read++];
  }
}

/** A strip's bytes, out of whole tokens. */
export function unweave(
  tokens: Uint8Array,
  { bytes, words }: Strip,
  { ranges }: FileParcel,
): Uint8Array {
  if (!words) return tokens;
  const stride = ranges[0].tokenBytes / 2;
  const [from, to] = [wordsIn(tokens), new Uint16Array(bytes / 2)];
  for (let written = 0, token = 0; written < to.length; token += stride) {
    for (let word = 0; word < words.length; word++) to[written++] = from[token + words[word]];
  }
  return new Uint8Array(to.buffer);
}
