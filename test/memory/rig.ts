// A pool over plain arrays, with pages whose contents can be checked.

import { PageShape } from '../../lib/memory/page';
import { Pool } from '../../lib/memory/pool';
import { PageSupply } from '../../lib/memory/supply';
import { Transaction } from '../../lib/memory/transaction';
import { KiB, MiB } from '../support/values';

/** No two blocks overlap by less, so a word at each multiple of it shows any damage. */
const STRIDE = 256;

export class Rig {
  buffers = new Map();
  /** Buffers that queued work is said to touch. */
  busy = new Set();
  calls = { allocate: 0, isBusy: 0 };
  heldBytes = 0;
  peakBytes = 0;
  /** Each has a `block`, a `label`, and a `page` if it is one. */
  live = [];
  /** Pages that only the reclaimer holds, oldest first. */
  soft = [];
  #labels = 0;

  constructor(options = {}) {
    this.pool = new Pool(
      {
        allocate: (bytes) => {
          if (bytes > this.pool.options.maxBufferBytes) throw new Error('The buffer is too large');
          this.buffers.set(this.calls.allocate, new Uint32Array(bytes / STRIDE));
          this.heldBytes += bytes;
          this.peakBytes = Math.max(this.peakBytes, this.heldBytes);
          return this.calls.allocate++;
        },
        release: (id) => {
          this.heldBytes -= this.buffers.get(id).length * STRIDE;
          this.buffers.delete(id);
        },
        isBusy: (id) => (this.calls.isBusy++, this.busy.has(id)),
        // A device may run the copies of one call in any order, so this spoils all targets first.
        copy: (copies) => {
          for (const { target } of copies) this.#wordsOf(target).fill(0);
          for (const { source, target } of copies) this.#wordsOf(target).set(this.#wordsOf(source));
        },
      },
      {
        limitBytes: 8 * MiB,
        fixedBytes: 0,
        maxBufferBytes: 8 * MiB,
        maxBlocks: 2 ** 20,
        minSlabBytes: 128 * KiB,
        growth: 0.25,
        ...options,
      },
    );
    this.pool.reclaimers.add({ evictOne: () => this.#evictOne() });
  }

  /** Takes the demands in one transaction, and gives the new entries of `live`. */
  take(demands) {
    const { pool } = this;
    const entries = Transaction.run((tx) =>
      demands.flatMap(({ kind, bytes, count }) => {
        if (kind === 'pages') {
          const supply = new PageSupply(
            pool,
            new PageShape([{ tokenBytes: bytes, alignment: 2 }], 1),
          );
          return supply.take(count, 0, tx).map((page) => ({ block: page.block, page, supply }));
        }
        const blocks = pool.allocate(kind, bytes, count, tx);
        tx.onAbort(() => blocks.forEach((block) => pool.free(block)));
        return blocks.map((block) => ({ block, home: undefined, isOwn: kind === 'own' }));
      }),
    );
    for (const entry of entries) {
      entry.label = ++this.#labels;
      this.#wordsOf(entry.block).fill(entry.label);
      if (entry.isOwn) entry.home = [entry.block.slab, 0];
      this.live.push(entry);
    }
    return entries;
  }

  /** Frees the live entries that `test` chooses. */
  free(test) {
    this.live = this.live.filter((entry, i) => !test(entry, i) || this.#free(entry));
  }

  /** Hands the unpinned pages that `test` chooses to the reclaimer. */
  soften(test) {
    this.live = this.live.filter((entry, i) => {
      if (!entry.page || entry.home || !test(entry, i)) return true;
      entry.page.soften();
      this.soft.push(entry);
      return false;
    });
  }

  pin(entry) {
    entry.block.pins = 1;
    entry.home = [entry.block.slab, entry.block.offset];
  }

  unpinAll() {
    for (const entry of this.live.filter(({ block }) => block.pins > 0)) {
      entry.block.pins = 0;
      entry.home = undefined;
    }
  }

  /** The entries that have lost their contents, or moved when they must not. */
  damaged() {
    return [...this.live, ...this.soft].filter(({ block, label, home }) => {
      const words = this.#wordsOf(block);
      const moved = home && (home[0] !== block.slab || home[1] !== block.offset);
      return moved || words.length * STRIDE < block.bytes || words.some((word) => word !== label);
    }).length;
  }

  clear() {
    this.free(() => true);
    while (this.#evictOne());
    this.pool.releaseAllIdle();
  }

  #evictOne() {
    const entry = this.soft.shift();
    entry?.page.harden();
    if (entry) this.#free(entry);
    return entry !== undefined;
  }

  #free({ block, page, supply }) {
    block.pins = 0;
    if (page) supply.drop(page);
    else this.pool.free(block);
  }

  #wordsOf({ slab, offset, bytes }) {
    return this.buffers
      .get(slab.buffer)
      .subarray(offset / STRIDE, Math.ceil((offset + bytes) / STRIDE));
  }
}
