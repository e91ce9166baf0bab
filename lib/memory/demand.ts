import { Block, type Heap } from './slab';

/** `count` blocks of `bytes` each: in a heap, or each at the start of a buffer of its own. */
export interface Demand {
  readonly kind: Heap | 'own';
  readonly bytes: number;
  readonly count: number;
}

/** One allocation of a call, and through `earlier` all those before it. */
export interface Order extends Demand {
  readonly pool: { place(order: Order): void };
  readonly blocks: readonly Block[];
  readonly earlier: Order | undefined;
  /** The blocks of this and the earlier ones. */
  readonly total: number;
  /** Whether all of those had addresses from the start. After one that had none, none has. */
  readonly isMet: boolean;
}

/** A claim for each kind and size of block in the orders. */
export function claimsOf(last: Order): Claim[] {
  const orders = [last];
  for (let order = last.earlier; order; order = order.earlier) orders.push(order);
  const claims: Claim[] = [];
  for (const { kind, bytes, count, blocks } of orders.reverse()) {
    let claim = claims.find((each) => each.kind === kind && each.bytes === bytes);
    if (!claim) claims.push((claim = new Claim(kind, bytes, 0)));
    claim.count += count;
    for (const block of blocks) claim.add(block);
  }
  return claims;
}

/** A demand with its blocks, which get their addresses in order. */
export class Claim implements Demand {
  /** The first so many blocks have addresses, and the others have none. */
  private placed: number;

  /** `blocks` are those that have addresses already. It adds the others to that list. */
  constructor(
    readonly kind: Demand['kind'],
    readonly bytes: number,
    public count: number,
    readonly blocks: Block[] = [],
  ) {
    this.placed = blocks.length;
  }

  /** How many blocks still have no address. */
  get missing(): number {
    return this.count - this.placed;
  }

  /** The part that is not met yet. */
  get rest(): Demand {
    return { kind: this.kind, bytes: this.bytes, count: this.missing };
  }

  /** Adds one of the `count` blocks. */
  add(block: Block): void {
    this.blocks.push(block);
    if (block.isPlaced) this.placed++;
  }

  /** The next block without an address, which the caller has to give one. It is made if need be. */
  next(): Block {
    return (this.blocks[this.placed++] ??= Block.unplaced(this.bytes));
  }

  /** The blocks without an address. A caller that places them all calls `markPlaced`. */
  unplaced(): Block[] {
    return this.blocks.slice(this.placed);
  }

  markPlaced(): void {
    this.placed = this.count;
  }

  /** Takes the addresses away again. */
  withdraw(remove: (block: Block) => void): void {
    while (this.placed > 0) remove(this.blocks[--this.placed]);
  }
}
