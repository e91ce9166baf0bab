// The tensors of a cache file: the header's checksum, each plane of each layer, their checksums.

import { isDeepStrictEqual } from 'node:util';
import { crc32 } from 'node:zlib';
import { isQuantized } from '../../device/dtype';
import { countPositions } from '../../memory/page';
import { type Parcel, parcelsOf, type PlaneRange, planeRangesOf } from '../../sequence/transfer';
import { expected } from '../../util/errors';
import { heldBy, partsOf, type StoredLayer } from '../contents';
import { ELEMENT_TYPE_OF, type Header, type TensorShape } from '../safetensors';
import { refusal, type Source } from '../source';

/** Small enough to stay in the processor's cache between the copy and the checksum. */
export const BATCH_BYTES = 2 * 2 ** 20;

/** Where each plane of each layer lies in a file. */
export class Layout {
  /** One for each plane of each layer. */
  readonly planes: TensorShape[] = [];
  private readonly ranges: PlaneRange[][] = [];
  private readonly firstPlanes: number[] = [];

  constructor(layers: readonly StoredLayer[]) {
    layers.forEach(({ spec, fills, number }, layer) => {
      const held = fills.map((fill) => heldBy(spec, fill));
      const tokens = countPositions(held.flat());
      this.ranges.push(planeRangesOf(spec, layer, held));
      this.firstPlanes.push(this.planes.length);
      spec.planes.forEach(({ name: planeName, dtype, heads, dim, tokenBytes }, plane) => {
        const name = `layers.${number}.${spec.retention.kind === 'state' ? `states.${plane}` : planeName}`;
        this.planes.push(
          isQuantized(dtype)
            ? { name, dtype: 'U8', shape: [tokens, tokenBytes] }
            : { name, dtype: ELEMENT_TYPE_OF[dtype], shape: [tokens, heads, dim] },
        );
      });
    });
  }

  get tensors(): TensorShape[] {
    return [
      { name: 'checksums.header', dtype: 'U32', shape: [1] },
      ...this.planes,
      { name: 'checksums.layers', dtype: 'U32', shape: [this.planes.length] },
    ];
  }

  /** Throws unless the header lists exactly these tensors. */
  checkTensors(header: Header): void {
    const wanted = this.tensors;
    for (let i = 0; i < Math.max(wanted.length, header.tensors.length); i++) {
      const { name, dtype, shape } = header.tensors.at(i) ?? {};
      if (isDeepStrictEqual({ name, dtype, shape }, wanted[i])) continue;
      throw expected(`tensor ${i}`, JSON.stringify(wanted[i] ?? 'nothing'), { name, dtype, shape });
    }
  }

  parcels(): Generator<Parcel> {
    return parcelsOf(this.ranges.flat(), BATCH_BYTES);
  }

  /** Which of `planes` a range is a part of. */
  indexOf({ layer, plane }: PlaneRange): number {
    return this.firstPlanes[layer] + plane;
  }

  /** Carries each plane's running checksum over a parcel. */
  accumulate(checksums: Uint32Array, { ranges }: Parcel, bytes: Uint8Array): void {
    for (const [range, part] of partsOf(ranges, bytes)) {
      const index = this.indexOf(range);
      checksums[index] = crc32(part, checksums[index]);
    }
  }
}

/** Compares the checksums of `planes` with the bytes of the file's last tensor. */
export function verifyChecksums(
  source: Source,
  planes: readonly TensorShape[],
  computed: Uint32Array,
  stored: Buffer,
): void {
  const damaged = planes.find((_, i) => computed[i] !== stored.readUInt32LE(4 * i));
  if (damaged) throw refusal(source, `${damaged.name} is damaged: its checksum does not match`);
}
