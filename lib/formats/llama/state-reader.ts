// A state as the tokens and rows of one sequence, in order of position however they are stored.

import type { Range } from '../../memory/page';
import { MetalKVError } from '../../util/errors';
import { rotatingBuffers } from '../../util/io/pacing';
import { allocate, copyBytes } from './bytes';
import type { Cache, Plane, Stream } from './cache-reader';
import { FileSource, type Input } from './file-io';
import { hasDeltaMagic } from './header';
import { type CacheLayout, elementBytesOf, type Rows, type StateLayout } from './layout';
import { Malformed } from './malformed';
import type { Runs } from './runs';
import { forEachShared, READ_SLACK_BYTES, tilesOf } from './section';
import { parseState, type State } from './state';
import { runAsync, type Source, type Steps } from './steps';
import { transpose } from './transpose';

const OLDEST_VERSION = 2;
export const NEWEST_VERSION = 4;

/** A transposed V is slow to read in short pieces, so this much of it is read at once. */
const READ_AHEAD_BYTES = 8 * 2 ** 20;

/** A newer server's tokens follow a marker of -1, this version and their count. */
const PACKED_VERSION = 1;

/** The one stream of a cache that has cells. */
interface Sequence extends Range {
  readonly stream: Stream;
  readonly cellsByPosition: Runs;
}

export class StateReader {
  readonly layout: StateLayout;
  /** The positions that each cache holds, with no gaps. */
  readonly ranges: readonly Range[];
  /** The size of all that follows the caches, such as recurrent state. */
  readonly tailBytes: number;
  private readonly sequences: Sequence[];
  /** Reads take turns, because they share the source's buffer. */
  private lastRead: Promise<unknown> = Promise.resolve();
  /** The rows that were last read of a transposed plane. */
  private block?: Range & { plane: Plane; bytes: Uint8Array };
  private readonly blockBuffers = rotatingBuffers(2);

  private constructor(
    /** How errors call it. */
    readonly name: string,
    private readonly input: Input,
    private readonly source: Source,
    private readonly state: State,
  ) {
    const { header, cellExtBytes, caches } = state;
    const version = header.kind === 'file' ? header.version : null;
    if (version !== null && (version < OLDEST_VERSION || version > NEWEST_VERSION)) {
      const known = `${OLDEST_VERSION} to ${NEWEST_VERSION}`;
      throw this.refusal(`it has version ${version}, and this release reads versions ${known}`);
    }
    if (state.isDeepSeek) throw this.refusal('it is a state of DeepSeek-V4');
    this.sequences = caches.map((cache) => this.sequenceIn(cache));
    const layouts = caches.map((cache, i) => layoutOf(cache, this.sequences[i].stream));
    this.layout = { version, cellExtBytes, caches: layouts };
    this.ranges = this.sequences.map(({ start, end }) => ({ start, end }));
    this.tailBytes = input.size - state.tailOffset;
  }

  /** Reads only headers and cell tables. The caller keeps `input` open while it uses the reader. */
  static async open(input: Input, name: string, signal?: AbortSignal): Promise<StateReader> {
    const source = new FileSource(input);
    const state = (await runAsync(hasDeltaMagic(source)))
      ? new Malformed('it is a delta, which has to be decoded first')
      : await runAsync(parseState(source), signal);
    if (!(state instanceof Malformed)) return new StateReader(name, input, source, state);
    const message = `Cannot load ${name} as a llama.cpp state: ${state.message}`;
    throw new MetalKVError('ERR_CORRUPT', message);
  }

  /** The tokens that were saved with it. A state that was taken from memory has none. */
  async readTokens(): Promise<Int32Array> {
    const { offset, end } = this.state.tokens;
    const words = new Int32Array(allocate(end - offset).buffer);
    await this.input.readInto(new Uint8Array(words.buffer), offset);
    if (words[0] !== -1) return words;
    // After the tokens comes the number of images and sounds among them.
    const [, version, count] = words;
    if (version === PACKED_VERSION && words[3 + count] === 0) return words.subarray(3, 3 + count);
    throw this.refusal('its prompt is not a plain list of tokens');
  }

  /** Fills `target` with rows that the cache holds, one after another. Calls may overlap. */
  readRows(rows: Rows, target: Uint8Array): Promise<void> {
    const { stream, cellsByPosition } = this.sequences[rows.cache];
    const { offset, lines, unitBytes } = stream[rows.side][rows.layer];
    const runs = cellsByPosition.slice(rows.start, rows.end);
    // Rows that lie in order need no buffer.
    if (lines === 1 && runs.length === 1) {
      return this.input.readInto(target, offset + runs.value(0) * unitBytes);
    }
    const read = this.lastRead.then(() => runAsync(this.gatherRows(rows, target)));
    this.lastRead = read.catch(() => {});
    return read;
  }

  /** Fills `target`, which has `tailBytes` bytes. */
  readTail(target: Uint8Array): Promise<void> {
    return this.input.readInto(target, this.state.tailOffset);
  }

  /** The error "Cannot load `name`: `reason`". */
  refusal(
    reason: string,
    code: 'ERR_CORRUPT' | 'ERR_UNSUPPORTED' | 'ERR_INCOMPATIBLE' = 'ERR_UNSUPPORTED',
  ): MetalKVError {
    return new MetalKVError(code, `Cannot load ${this.name}: ${reason}`);
  }

  private sequenceIn({ streams }: Cache): Sequence {
    const [stream, ...others] = streams.filter((stream) => stream !== null);
    if (!stream) throw this.refusal('it holds no tokens');
    if (others.length > 0 || stream.mostSequences > 1) {
      throw this.refusal('it holds more than one sequence');
    }
    const cellsByPosition = stream.positions.inverse();
    const { start, end } = stream.positions.valueRange();
    if (!cellsByPosition || end - start !== stream.cells) {
      throw this.refusal('it repeats or skips a position, as a prompt with an image does');
    }
    const isOdd = (plane: Plane): boolean => plane.unitBytes !== elementBytesOf(plane);
    if (stream.transposedValues && stream.values.some(isOdd)) {
      throw this.refusal('its transposed values have the wrong size for their type', 'ERR_CORRUPT');
    }
    return { stream, cellsByPosition, start, end };
  }

  private *gatherRows({ cache, side, layer, start, end }: Rows, target: Uint8Array): Steps<void> {
    const sequence = this.sequences[cache];
    const plane = sequence.stream[side][layer];
    if (plane.lines === 1) return yield* gather(this.source, sequence, plane, start, target);

    const rowBytes = plane.lines * plane.unitBytes;
    if (this.block?.plane !== plane || start < this.block.start || end > this.block.end) {
      this.block = undefined;
      const most = Math.max(end - start, Math.floor(READ_AHEAD_BYTES / rowBytes));
      const count = Math.min(most, sequence.end - start);
      const [lines, bytes] = [0, 1].map(() => this.blockBuffers(count * rowBytes));
      yield* gather(this.source, sequence, plane, start, lines);
      transpose(lines, bytes, plane.lines, plane.unitBytes);
      this.block = { plane, start, end: start + count, bytes };
    }
    const at = (start - this.block.start) * rowBytes;
    target.set(this.block.bytes.subarray(at, at + target.length));
  }
}

function layoutOf({ streams }: Cache, stream: Stream): CacheLayout {
  const formats = (planes: Plane[]) =>
    planes.map(({ type, lines, unitBytes }) => ({ type, rowBytes: lines * unitBytes }));
  return {
    streams: streams.length,
    transposedValues: stream.transposedValues,
    rotation: stream.rotation,
    keys: formats(stream.keys),
    values: formats(stream.values),
  };
}

/** Fills `target`, line by line, with the plane's cells from position `start` on. */
function* gather(
  source: Source,
  { stream, cellsByPosition }: Sequence,
  { offset, lines, unitBytes }: Plane,
  start: number,
  target: Uint8Array,
): Steps<void> {
  const cells = target.length / lines / unitBytes;
  const runs = cellsByPosition.slice(start, start + cells);
  const parentCells = stream.cells;
  // Lines that are mostly unwanted are read one by one.
  const step = (parentCells - cells) * unitBytes > READ_SLACK_BYTES ? 1 : lines;
  for (let line = 0; line < lines; line += step) {
    const parentOffset = offset + line * parentCells * unitBytes;
    for (const tile of tilesOf({
      lines: step,
      cells,
      unitBytes,
      parentOffset,
      parentCells,
      runs,
    })) {
      const base = line * cells * unitBytes + tile.offset;
      yield* forEachShared(tile, source, (at, bytes, from, length) =>
        copyBytes(bytes, from, target, base + at, length),
      );
    }
  }
}
