import type { Order } from './demand';

type Step = () => void;

/**
 * How a call stays all or nothing across rows and layers. While it plans, it may check and allocate
 * but changes nothing; the steps that it leaves for the commit cannot be refused.
 *
 * Blocks get their addresses between the plan and the commit, all at once. So the pool knows all that
 * a call needs before it evicts anything, and a plan must not read an address.
 */
export class Transaction {
  /** The last that the plan has made. The pool sets this. */
  order: Order | undefined;
  private readonly commits: Step[] = [];
  private readonly aborts: Step[] = [];

  /** Plans, and then commits or aborts. */
  static run<T>(plan: (tx: Transaction) => T): T {
    const tx = new Transaction();
    let result: T;
    try {
      result = plan(tx);
      tx.order?.pool.place(tx.order);
    } catch (error) {
      for (const undo of tx.aborts.reverse()) undo();
      throw error;
    }
    tx.commit();
    return result;
  }

  onCommit(step: Step): void {
    this.commits.push(step);
  }

  onAbort(undo: Step): void {
    this.aborts.push(undo);
  }

  /** Only a failed device throws here. The later steps still run, so that no page is lost. */
  private commit(): void {
    let failure: { error: unknown } | undefined;
    for (const step of this.commits) {
      try {
        step();
      } catch (error) {
        failure ??= { error };
      }
    }
    if (failure) throw failure.error;
  }
}
