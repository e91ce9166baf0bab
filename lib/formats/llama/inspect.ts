import { MetalKVError } from '../../util/errors';
import { type Appendage, findAppendix } from './appendix';
import type { Plane, Stream } from './cache-reader';
import { openDelta, verifyDelta } from './decode';
import { typeName } from './ggml';
import { DELTA_VERSION, hasDeltaMagic } from './header';
import { Malformed } from './malformed';
import { parseState, type StateHeader } from './state';
import { ignoreProgress, type Source, type Steps } from './steps';

/** The keys or the values of one layer. */
export interface PlaneInfo {
  /** The ggml type's name, such as `'f16'` or `'q8_0'`; `'type N'` for one that is not known. */
  type: string;
  /** The bytes of one cell. */
  rowBytes: number;
}

/** One stream of a cache: the cells of a sequence, and their rows. */
export interface StreamInfo {
  /** The number of cells. With none, everything else is empty too. */
  cells: number;
  /** The half-open range from the lowest position to the highest. */
  positions: { start: number; end: number };
  /** Whether two cells have the same position. Such a state cannot be a parent. */
  repeatsPositions: boolean;
  /** Whether V is stored transposed, as it is without flash attention. */
  transposedValues: boolean;
  /** The sizes of the Hadamard matrices that rotated K and V, or 0. Only version 4 says. */
  rotation?: { keys: number; values: number };
  /** One entry for each layer. */
  keys: PlaneInfo[];
  /** One entry for each layer, or none in a cache without V. */
  values: PlaneInfo[];
}

/** A llama.cpp sequence state. */
export interface StateInfo {
  kind: 'state';
  /** The size of the whole state. */
  byteLength: number;
  /** How it begins. */
  header: StateHeader;
  /** The size of each cell's M-RoPE extension. */
  cellExtBytes: number;
  /** Usually one; two for a sliding-window model; and three more for DeepSeek-V4. */
  caches: {
    streams: StreamInfo[];
    /** Set for DeepSeek-V4's three, in which a cell stands for several tokens. */
    compressed?: true;
  }[];
  /** The bytes in K and V rows. */
  kvBytes: number;
  /** The bytes after the last cache and before any appendix, such as recurrent state. They are never shared. */
  tailBytes: number;
  /** What a server appended, if anything. */
  appendix?: {
    /** Earlier states to go back to, each with the length of the prompt at that time. */
    checkpoints: { tokens: number; byteLength: number }[];
    /** The size of the draft model's state, or 0. */
    draftBytes: number;
  };
}

/** A delta whose checksums are right. */
export interface DeltaInfo {
  kind: 'delta';
  /** The size of the delta. */
  byteLength: number;
  /** The version of the delta format. */
  version: number;
  /** The id that the parent was given. */
  parentId: bigint;
  /** The size of the parent. */
  parentBytes: number;
  /** The size of the state that it decodes to. */
  stateBytes: number;
  /** The K and V bytes that come from the parent. */
  sharedBytes: number;
}

/** Neither a state that can be parsed nor a sound delta. */
export interface UnreadableInfo {
  kind: 'unreadable';
  /** The size of the input. */
  byteLength: number;
  /** What is wrong, in a sentence. */
  reason: string;
}

/** What some bytes turned out to be. */
export type Inspection = StateInfo | DeltaInfo | UnreadableInfo;

export function* inspect(source: Source, cellExtHint?: number): Steps<Inspection> {
  if (yield* hasDeltaMagic(source)) return yield* inspectDelta(source);

  const state = yield* parseState(source, cellExtHint);
  if (state instanceof Malformed) {
    return unreadable(source, `Not a llama.cpp state: ${state.message}`);
  }
  const caches = state.caches.map(({ streams, compressed }) => ({
    streams: streams.map(describeStream),
    ...(compressed && { compressed }),
  }));
  const { offset, appendages } = yield* findAppendix(source, state.tailOffset);
  let kvBytes = 0;
  for (const { cells, keys, values } of caches.flatMap((cache) => cache.streams)) {
    for (const plane of [...keys, ...values]) kvBytes += cells * plane.rowBytes;
  }
  return {
    kind: 'state',
    byteLength: source.size,
    header: state.header,
    cellExtBytes: state.cellExtBytes,
    caches,
    kvBytes,
    tailBytes: offset - state.tailOffset,
    ...(appendages.length > 0 && { appendix: describeAppendix(appendages) }),
  };
}

function describeAppendix(appendages: Appendage[]): StateInfo['appendix'] {
  const sized = appendages.map(({ tokens, offset, end }) => ({ tokens, byteLength: end - offset }));
  return {
    checkpoints: sized.flatMap(({ tokens, byteLength }) =>
      tokens === null ? [] : [{ tokens, byteLength }],
    ),
    draftBytes: sized.find(({ tokens }) => tokens === null)?.byteLength ?? 0,
  };
}

function* inspectDelta(delta: Source): Steps<DeltaInfo | UnreadableInfo> {
  try {
    const header = yield* openDelta(delta);
    yield* verifyDelta(header, delta, ignoreProgress);
    const { parentId, parentBytes, stateBytes, sharedBytes } = header;
    return {
      kind: 'delta',
      byteLength: delta.size,
      version: DELTA_VERSION,
      parentId,
      parentBytes,
      stateBytes,
      sharedBytes,
    };
  } catch (error) {
    if (!(error instanceof MetalKVError) || error.code === 'ERR_OUT_OF_MEMORY') throw error;
    return unreadable(delta, error.message);
  }
}

function unreadable(source: Source, reason: string): UnreadableInfo {
  return { kind: 'unreadable', byteLength: source.size, reason };
}

function describeStream(stream: Stream | null): StreamInfo {
  return {
    cells: stream?.cells ?? 0,
    positions: stream?.positions.valueRange() ?? { start: 0, end: 0 },
    repeatsPositions: stream?.positions.inverse() === null,
    transposedValues: stream?.transposedValues ?? false,
    ...(stream?.rotation && { rotation: stream.rotation }),
    keys: stream?.keys.map(describePlane) ?? [],
    values: stream?.values.map(describePlane) ?? [],
  };
}

function describePlane({ type, lines, unitBytes }: Plane): PlaneInfo {
  return { type: typeName(type), rowBytes: lines * unitBytes };
}
