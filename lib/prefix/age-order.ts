/** What an `AgeOrder` keeps in each of its entries. */
export class Aged {
  older: Aged = this;
  newer: Aged = this;
}

/**
 * Entries from the least to the most recently used. A `Set` would do, but finding its first entry
 * steps over all that were deleted before it, which makes evicting many of them quadratic.
 */
export class AgeOrder<Entry extends Aged> {
  /** It closes the ring: it comes after the newest entry, and before the oldest. */
  private readonly ends = new Aged();

  /** There has to be one. */
  get oldest(): Entry {
    return this.ends.newer as Entry;
  }

  /** Adds an entry as the newest, or moves it there. */
  touch(entry: Entry): void {
    this.delete(entry);
    entry.older = this.ends.older;
    entry.newer = this.ends;
    entry.older.newer = this.ends.older = entry;
  }

  delete(entry: Entry): void {
    entry.older.newer = entry.newer;
    entry.newer.older = entry.older;
    entry.older = entry.newer = entry;
  }
}
