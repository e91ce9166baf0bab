// A llama.cpp state on a device. Its rows are kept as the engine wrote them, whatever their type.

import { stackOf } from '../../caches/cache';
import { LayerCache } from '../../caches/layer-cache';
import { ModelCache } from '../../caches/model-cache';
import type { Device } from '../../device/device';
import { Plane } from '../../device/dtype';
import { type Rows, SIDES, type StateLayout } from '../../formats/llama/layout';
import type { StateReader } from '../../formats/llama/state-reader';
import { writeStateFile } from '../../formats/llama/state-writer';
import { pagedSpec } from '../../models/description';
import { Image } from '../../sequence/image';
import { restoreChain } from '../../sequence/restore';
import {
  FullRetention,
  type Retention,
  StateRetention,
  WindowRetention,
} from '../../sequence/retention';
import {
  bytesOfRange,
  download,
  type Parcel,
  parcelsOf,
  planeRangesOf,
  releaseAll,
  upload,
} from '../../sequence/transfer';
import { rotatingBuffers } from '../../util/io/pacing';
import type { Profile } from './profile';
import type { StateFile } from './state-file';

/** Recurrent state can take hundreds of megabytes, so it is cut into layers of this size. */
const TAIL_PIECE_BYTES = 2 ** 20;

/** Read at once. Larger buffers cost page faults, and make V8 collect its garbage. */
const PARCEL_BYTES = 2 ** 20;

/** The most bytes of a token in one layer, unless a single row has more: pages of about 1 MiB. */
const LAYER_TOKEN_BYTES = 2 ** 15;

/** The keys or the values of one of the engine's layers. */
interface Source extends Pick<Rows, 'cache' | 'side' | 'layer'> {
  readonly rowBytes: number;
}

/**
 * The planes of each of our layers. One has those of many of the engine's, since the work of storing
 * and restoring follows the number of pages more than their size.
 */
function groupSources({ caches }: StateLayout): Source[][] {
  const groups: Source[][] = [];
  caches.forEach((formats, cache) => {
    let room = 0;
    for (const side of SIDES) {
      formats[side].forEach(({ rowBytes }, layer) => {
        if (rowBytes > room) {
          groups.push([]);
          room = LAYER_TOKEN_BYTES;
        }
        groups[groups.length - 1].push({ cache, side, layer, rowBytes });
        room -= rowBytes;
      });
    }
  });
  return groups;
}

/** A layer of bytes that nothing computes with. Every ggml row is a whole number of 16-bit words. */
class OpaqueCache extends LayerCache {
  constructor(device: Device, retention: Retention, sizes: number[]) {
    const planes = sizes.map((bytes) => new Plane('words', 'f16', 1, bytes / 2));
    super(device, { spec: pagedSpec('llama.cpp', planes, Infinity, retention), options: {} });
  }

  get kind(): 'hidden' {
    return 'hidden';
  }
}

/** Its layers hold the state's keys and values, cache after cache, and then its tail's pieces. */
export class StateCache {
  readonly model: ModelCache;
  /** Of each of the state's caches. */
  readonly #retentions: Retention[];
  /** By layer and plane. */
  readonly #sources: Source[][];
  readonly #tailOffsets: number[];

  constructor(
    device: Device,
    private readonly profile: Profile,
  ) {
    const { layout, window, tailBytes } = profile;
    this.#retentions = [
      new FullRetention(),
      ...(window ? [new WindowRetention(window, 0, 0)] : []),
    ];
    this.#sources = groupSources(layout);
    const pieces = Math.ceil(tailBytes / TAIL_PIECE_BYTES);
    this.#tailOffsets = Array.from({ length: pieces }, (_, i) => i * TAIL_PIECE_BYTES);

    const attention = this.#sources.map((planes) => {
      const sizes = planes.map(({ rowBytes }) => rowBytes);
      return new OpaqueCache(device, this.#retentions[planes[0].cache], sizes);
    });
    const tail = this.#tailOffsets.map((offset) => {
      const bytes = Math.min(TAIL_PIECE_BYTES, tailBytes - offset);
      return new OpaqueCache(device, new StateRetention(), [bytes]);
    });
    this.model = new ModelCache([...attention, ...tail]);
  }

  /** Grows to the first `end` positions of `state`. What it holds already must be a prefix of it. */
  async extend(state: StateReader, end: number): Promise<void> {
    this.#assertHolds(state, end);
    const { context, geometry, layers } = stackOf(this.model);
    const start = this.model.offset;
    const tail = new Uint8Array(state.tailBytes);
    await state.readTail(tail);

    const parcels = layers.flatMap(({ spec }, index) => {
      const { retention } = spec;
      const wanted = retention.needsCheckpoints ? retention.neededAt(end) : [{ start, end }];
      return [...parcelsOf(planeRangesOf(spec, index, [wanted]), PARCEL_BYTES)];
    });
    const buffers = rotatingBuffers();
    const read = async ({ ranges, bytes }: Parcel): Promise<Uint8Array> => {
      const piece = ranges[0].layer - this.#sources.length;
      if (piece >= 0) return tailPiece(tail, this.#tailOffsets[piece]);
      const target = buffers(bytes);
      let at = 0;
      for (const range of ranges) {
        const rows = { ...range, ...this.#sources[range.layer][range.plane] };
        await state.readRows(rows, target.subarray(at, (at += bytesOfRange(range))));
      }
      return target;
    };

    const parts = layers.map((layer) => layer.bareImage().beginUpload());
    try {
      await upload(context, parts, parcels, read, () => {});
      context.driver.assertUsable();
      for (const part of parts) part.endUpload(end);
      restoreChain(layers, [new Image(context, geometry, start, end, parts)], end);
    } finally {
      releaseAll(context, parts);
    }
  }

  /** Writes all that it holds, which is the state after `tokens`. */
  async writeTo({ handle }: StateFile, tokens: number[]): Promise<void> {
    const { context, layers } = stackOf(this.model);
    const end = tokens.length;
    const fetch = (layer: number, plane: number, start: number, end: number, to: Uint8Array) => {
      const { tokenBytes } = layers[layer].spec.planes[plane];
      return download(context, layers, [{ layer, row: 0, plane, tokenBytes, start, end }], to);
    };
    const tail = new Uint8Array(this.profile.tailBytes);
    for (const [piece, offset] of this.#tailOffsets.entries()) {
      await fetch(this.#sources.length + piece, 0, end - 1, end, tailPiece(tail, offset));
    }
    await writeStateFile(handle, this.profile.layout, {
      tokens,
      tail,
      ranges: this.#retentions.flatMap((retention) => retention.neededAt(end)),
      readRows: ({ cache, side, layer, start, end }, target) => {
        const isIt = (source: Source): boolean =>
          source.cache === cache && source.side === side && source.layer === layer;
        const ours = this.#sources.findIndex((planes) => planes.some(isIt));
        return fetch(ours, this.#sources[ours].findIndex(isIt), start, end, target);
      },
    });
  }

  [Symbol.dispose](): void {
    this.model.dispose();
  }

  /** The window comes from the GGUF's header, which llama.cpp is free to overrule. */
  #assertHolds(state: StateReader, end: number): void {
    const { layout, tailBytes } = this.profile;
    if (JSON.stringify(state.layout) !== JSON.stringify(layout) || state.tailBytes !== tailBytes) {
      throw state.refusal('its layout differs from that of earlier states', 'ERR_INCOMPATIBLE');
    }
    state.ranges.forEach((held, cache) => {
      const start = this.#retentions[cache].oldestNeededAt(end);
      if (held.start === start && held.end >= end) return;
      const ranges = `positions ${held.start} to ${held.end}, and not ${start} to ${end}`;
      throw state.refusal(`its cache ${cache} holds ${ranges}`);
    });
  }
}

function tailPiece(tail: Uint8Array, offset: number): Uint8Array {
  return tail.subarray(offset, offset + TAIL_PIECE_BYTES);
}
