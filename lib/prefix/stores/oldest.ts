import { pacer } from '../../util/io/pacing';
import type { EntryFile } from './directory';

/**
 * Of all the entries that it is shown, keeps the least recently used, as few as add up to `bytes`.
 * So a survey of a large directory holds only a share of it, and never sorts it in one go.
 */
export class OldestEntries {
  /** A binary heap, with the most recently used on top. */
  private readonly heap: EntryFile[] = [];
  private held = 0;

  constructor(private readonly bytes: number) {}

  add(entry: EntryFile): void {
    const { heap } = this;
    if (this.held >= this.bytes && entry.usedAt >= heap[0].usedAt) return;
    let at = heap.length;
    for (let parent; at > 0 && heap[(parent = (at - 1) >> 1)].usedAt < entry.usedAt; at = parent) {
      heap[at] = heap[parent];
    }
    heap[at] = entry;
    this.held += entry.footprint;
    while (this.held - heap[0].footprint >= this.bytes) this.takeNewest();
  }

  /** Empties it into a list that has the oldest last. */
  async takeAll(): Promise<EntryFile[]> {
    const pause = pacer();
    const entries: EntryFile[] = [];
    while (this.heap.length > 0) {
      entries.push(this.takeNewest());
      await pause();
    }
    return entries;
  }

  private takeNewest(): EntryFile {
    const { heap } = this;
    const [newest, last] = [heap[0], heap[heap.length - 1]];
    const length = heap.length - 1;
    let at = 0;
    for (let child; (child = 2 * at + 1) < length; at = child) {
      if (child + 1 < length && heap[child + 1].usedAt > heap[child].usedAt) child++;
      if (heap[child].usedAt <= last.usedAt) break;
      heap[at] = heap[child];
    }
    heap[at] = last;
    heap.pop();
    this.held -= newest.footprint;
    return newest;
  }
}
