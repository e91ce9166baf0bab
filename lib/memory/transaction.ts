type Step = () => void;

/**
 * How a call stays all or nothing across rows and layers. While it plans, it may check and allocate
 * but changes nothing; the steps that it leaves for the commit cannot be refused.
 */
export class Transaction {
  private readonly commits: Step[] = [];
  private readonly aborts: Step[] = [];

  /** Plans, and then commits or aborts. */
  static run<T>(plan: (tx: Transaction) => T): T {
    const tx = new Transaction();
    let result: T;
    try {
      result = plan(tx);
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
