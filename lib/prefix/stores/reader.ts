import type { Image } from '../../sequence/image';
import { addPositions, releaseAll, uploadTo } from '../../sequence/transfer';
import { pacer, rotatingBuffers } from '../../util/io/pacing';
import { roundDown, roundUp } from '../../util/numbers';
import type { Chain } from '../chain';
import type { Passage } from '../passage';
import {
  type Addresses,
  CHUNK_TOKENS,
  keysOf,
  lastChunkOf,
  type Part,
  type Place,
} from './address';
import { archivesAlong } from './branches';
import type { Connection } from './connection';
import { HEADER_BYTES } from './entry';
import type { Load } from './load';
import { type Finding, findResumePoint, type Source, sourceOf } from './lookup';

/** A part, with the image that it goes into. */
interface Delivery extends Part {
  readonly image: Image;
  /** Set in the last part of a chunk: with it, the image has all positions up to here. */
  readonly completes?: number;
}

/** One restore's reading of a store. Whatever goes wrong, the load keeps what was read before. */
export class Reader {
  private readonly source: Source;
  private readonly addresses: Addresses;
  /** The images that are being filled. They cannot be evicted, so each is small. */
  private readonly unfinished = new Set<Image>();
  /** Of the exact copies that it has read. */
  private exactKeys: string[] = [];

  constructor(
    private readonly connection: Connection,
    private readonly finding: Finding,
    private readonly load: Load,
    private readonly chain: Chain,
  ) {
    this.source = sourceOf(connection, load.signal);
    this.addresses = finding.addresses;
  }

  /** Brings the chain up to what was found, or as near as the store allows. */
  async read(): Promise<void> {
    const { source, addresses, load, chain } = this;
    let target = this.finding.reusable;
    await load.takeTurn({ chain, target });
    if (chain.end < target) await this.readChunks(target);
    if (!addresses.scheme.needsCheckpoints) return this.readLatestCopies();
    if (chain.end < target)
      target = await findResumePoint(source, addresses, load.reusable, chain.end);
    while (target > load.reusable && !(await this.readCheckpoint(target))) {
      target = await findResumePoint(source, addresses, load.reusable, target - 1);
    }
  }

  /** Marks what was read as used, from position 0: the next process needs that too. */
  async touch(): Promise<void> {
    const { addresses } = this;
    const end = this.chain.reusable;
    if (end === 0) return;
    const pause = pacer();
    const keys: string[] = [];
    for (let chunk = 0; chunk <= lastChunkOf(end); chunk++) {
      await pause();
      keys.push(addresses.at(chunk).branchesKey, ...keysOf(this.partsOf(chunk)));
    }
    if (addresses.scheme.needsCheckpoints) {
      const { place, ending } = addresses.endingAt(end);
      keys.push(place.markKey, ...keysOf(place.checkpointParts(ending)));
    }
    const archives = await archivesAlong(this.connection, addresses, end);
    await this.connection.touch([...keys, ...this.exactKeys, ...archives]);
  }

  private partsOf(chunk: number): Part[] {
    const { tail } = this.finding.route;
    const place = this.addresses.at(chunk);
    return place.chunkParts(tail?.start === place.own.start ? tail : place.own);
  }

  private async readChunks(target: number): Promise<void> {
    let partial: Required<Delivery> | undefined;
    try {
      await this.readParts(this.deliveriesUpTo(target), (part) => {
        const { image, completes } = part;
        if (completes === undefined) return;
        partial = completes < image.end ? { ...part, completes } : undefined;
        if (!partial) this.finish(image, completes);
      });
    } finally {
      if (partial) this.finish(partial.image, partial.completes);
      this.abandon();
    }
  }

  /** Each image ends with both a chunk and a page, so that no page is left half empty. */
  private *deliveriesUpTo(target: number): Generator<Delivery> {
    const { pageTokens } = this.chain.scheme.bare.context;
    let span = CHUNK_TOKENS;
    while (span % pageTokens !== 0) span += CHUNK_TOKENS;
    let image: Image | undefined;
    for (let at = roundDown(this.chain.end, CHUNK_TOKENS); at < target; at += CHUNK_TOKENS) {
      if (!image || at >= image.end)
        image = this.begin(at, Math.min(target, roundUp(at + 1, span)));
      const parts = this.partsOf(at / CHUNK_TOKENS);
      for (const part of parts.slice(0, -1)) yield { ...part, image };
      yield { ...parts[parts.length - 1], image, completes: Math.min(target, at + CHUNK_TOKENS) };
    }
  }

  private async readCheckpoint(position: number): Promise<boolean> {
    const { place, ending } = this.addresses.endingAt(position);
    const image = this.begin(position, position);
    try {
      const whole = await this.readParts(
        place.checkpointParts(ending).map((part) => ({ ...part, image })),
      );
      if (!whole) return false;
      if (this.addresses.scheme.hasExactCopies) await this.readCopies(image, place, ending);
      this.finish(image, position);
      return true;
    } finally {
      this.abandon();
    }
  }

  /** The exact copies at the end of the stored prompt, if they reach back to the chain's end. */
  private async readLatestCopies(): Promise<void> {
    const { addresses, chain } = this;
    const { matched, tail } = this.finding.route;
    const end = tail?.end ?? matched;
    if (!addresses.scheme.hasExactCopies || chain.end === 0 || chain.checkpointAt(chain.end))
      return;
    // Another load may have brought the chain past where the stored prompt departs from this one.
    if (chain.end > matched) return;
    const place = addresses.at(lastChunkOf(end));
    const image = this.begin(end, end);
    try {
      await this.readCopies(image, place, tail ?? addresses.endingAt(end).ending);
      if (this.load.signal.aborted) return;
      for (const layer of image.layers) layer.endUpload(end);
      chain.addExactCopies(image);
    } finally {
      this.abandon();
    }
  }

  /** Fills the image's layers of exact copies, or leaves them bare: a restore can do without. */
  private async readCopies(image: Image, place: Place, ending: Passage): Promise<void> {
    const parts = place.exactParts(ending);
    const [isStored] = await this.source.has([place.exactKey(ending)]);
    if (isStored && (await this.readParts(parts.map((part) => ({ ...part, image }))))) {
      this.exactKeys = keysOf(parts);
    } else {
      releaseAll(
        image.context,
        image.layers.filter(({ spec }) => spec.retention.kind === 'exact'),
      );
    }
  }

  /** Stops, and gives false, at the first part that is damaged or gone. */
  private async readParts(
    parts: Iterable<Delivery>,
    onLoaded: (part: Delivery) => void = () => {},
  ): Promise<boolean> {
    // Not kept for the next call: a store that has timed out may still write to them.
    const allocate = rotatingBuffers();
    const trouble = await uploadTo(this.chain.scheme.bare.context, parts, {
      read: ({ key, bytes }) => this.source.read(key, allocate(HEADER_BYTES + bytes)),
      place: ({ image, ranges }) => {
        this.load.signal.throwIfAborted();
        return addPositions(image.layers, ranges);
      },
      onLoaded,
    });
    if (trouble === 'absent') this.connection.totals.missing++;
    return trouble === undefined;
  }

  /** An image to fill: with the ranges of `[start, end)`, or if that is empty, with a checkpoint. */
  private begin(start: number, end: number): Image {
    const image = this.chain.scheme.bare.derive(start, end, (layer) =>
      layer.isCheckpoint === (start === end) ? layer.beginUpload() : layer.empty(),
    );
    this.unfinished.add(image);
    return image;
  }

  private finish(image: Image, end: number): void {
    if (image.context.driver.closed) return;
    this.unfinished.delete(image);
    this.load.add(image.derive(image.start, end, (layer) => layer.endUpload(end)));
  }

  private abandon(): void {
    releaseAll(this.chain.scheme.bare.context, [...this.unfinished]);
    this.unfinished.clear();
  }
}
