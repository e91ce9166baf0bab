import { checkOwn } from '../device/context';
import { assertLive, Handle, LIFETIME, Lifetime } from '../device/handle';
import { Image } from '../sequence/image';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';

const IMAGE = Symbol('image');

/**
 * The positions `[start, end)` of a cache, which no later write can change. `cache.snapshot()`
 * makes one. It shares the cache's pages, so it copies nothing, and it outlives the cache. Whatever
 * its start, it holds a windowed layer's sinks and whole window at `end`, and a recurrent layer's
 * state at `end`.
 *
 * @example
 * ```ts
 * using snapshot = cache.snapshot();
 * cache.dispose();
 * console.log(snapshot?.start, snapshot?.end, snapshot?.byteLength); // 0 10 16384
 * ```
 */
export class Snapshot extends Handle {
  /** Its first position. */
  readonly start: number;
  /** The cache's offset when it was taken. */
  readonly end: number;
  readonly #image: Image;

  private constructor(image: Image) {
    const context = checkOwn(image?.context, 'Snapshot', 'cache.snapshot()');
    super(new Lifetime(context, 'snapshot', image));
    this.#image = image;
    this.start = image.start;
    this.end = image.end;
  }

  /** @internal Takes over the image. */
  static of(image: Image): Snapshot {
    return new Snapshot(image);
  }

  /** @internal */
  get [IMAGE](): Image {
    return this.#image;
  }

  /** The size of every page that it holds, whole, whether or not others hold it too. */
  get byteLength(): number {
    assertLive(this);
    return this.#image.byteLength;
  }

  /**
   * Cuts it in two at position `at`, and disposes the original. An empty part is `null`. Windows
   * and recurrent states go to the second part, so the first part of such a snapshot cannot be
   * restored, only merged back.
   *
   * @example
   * ```ts
   * const [before, after] = cache.snapshot()!.split(4);
   * console.log(before?.end, after?.start, after?.end); // 4 4 10
   * ```
   */
  split(at: number): [Snapshot | null, Snapshot | null] {
    assertLive(this);
    const image = this.#image;
    const { start, end } = image;
    if (check.signedInteger('at', at) <= start || at >= end) {
      this[LIFETIME].disown();
      return at <= start ? [null, new Snapshot(image)] : [new Snapshot(image), null];
    }
    assertOneRow('split', image);
    const [before, after] = image.split(at);
    this.dispose();
    return [new Snapshot(before), new Snapshot(after)];
  }

  /**
   * Joins `child` to the `parent` that ends where it starts, and disposes both. If either is
   * `null`, the other is disposed and the result is `null`.
   *
   * @example
   * ```ts
   * const [before, after] = cache.snapshot()!.split(4);
   * using whole = Snapshot.merge(before, after);
   * console.log(whole?.start, whole?.end); // 0 10
   * ```
   */
  static merge(parent: Snapshot | null, child: Snapshot | null): Snapshot | null {
    const first = parent === null ? null : imageOf('parent', parent);
    const second = child === null ? null : imageOf('child', child);
    if (first && second) {
      first.context.assertSame('child', second.context);
      assertGeometry('child', first.geometry, second.geometry);
      if (first.end !== second.start) {
        throw expected('the start of child', `${first.end}, the end of parent,`, second.start);
      }
      assertOneRow('merge', first);
    }
    const merged = first && second && new Snapshot(Image.concat(first, second));
    parent?.dispose();
    child?.dispose();
    return merged;
  }
}

/** @internal */
export function imageOf(name: string, snapshot: unknown): Image {
  if (!(snapshot instanceof Snapshot)) throw expected(name, 'a Snapshot or null', snapshot);
  assertLive(snapshot, name);
  return snapshot[IMAGE];
}

/** @internal */
export function assertGeometry(name: string, wanted: string, given: string): void {
  if (wanted === given) return;
  // A model's geometry has a line for each layer, and only the first that differs is of interest.
  const [ours, theirs] = [wanted.split('\n'), given.split('\n')];
  const line = ours.findIndex((text, i) => text !== theirs[i]);
  const where = line > 0 ? ` (layer ${line - 1})` : '';
  throw new MetalKVError(
    'ERR_INCOMPATIBLE',
    `Expected ${ours[line]} for ${name}${where}, received ${theirs[line]}`,
  );
}

/** @internal */
export function assertOneRow(action: string, { batchSize }: { batchSize: number }): void {
  if (batchSize <= 1) return;
  throw new MetalKVError(
    'ERR_INVALID_ARGUMENT',
    `Cannot ${action} a range of ${batchSize} rows: a batch is taken and restored whole. Use extractRow()`,
  );
}
