import type { QueryRun } from '../device/driver';
import type { Range } from '../memory/page';

/** What one row brings to a step. */
export interface RowInput {
  readonly length: number;
  /** For a tree of drafts: each token's parent, which comes earlier, or -1. */
  readonly parents?: readonly number[];
  /** Ascending ranges of its tokens, counted from its first, that all see each other. */
  readonly spans?: readonly Range[];
}

/** Where each row's tokens lie in a step's tensors, and what they see. All layers share one. */
export class StepLayout {
  readonly tokens: number;
  /** For each row. Its tokens are in the one row of the tensors, after those of the row before. */
  readonly runs: readonly QueryRun[];
  /** Whether each token sees just itself and the tokens before it: there is no tree and no span. */
  readonly isCausal: boolean;

  /** `held` is each row's length before the step. */
  constructor(rows: readonly RowInput[], held: (row: number) => number) {
    let tokens = 0;
    this.runs = rows.map(({ length: count, parents, spans }, index) => {
      const column = tokens;
      tokens += count;
      return { row: 0, column, count, position: held(index), parents, spans };
    });
    this.tokens = tokens;
    this.isCausal = rows.every(({ parents, spans }) => !parents && !spans);
  }

  starts(): Int32Array {
    return Int32Array.from([...this.runs.map(({ column }) => column), this.tokens]);
  }

  /** Fills `target` with each token's position, which in a tree follows from its depth. */
  positionsInto(target: Int32Array): Int32Array {
    for (const { column, count, position, parents } of this.runs) {
      for (let i = 0; i < count; i++) {
        const parent = parents ? parents[i] : i - 1;
        target[column + i] = parent < 0 ? position : target[column + parent] + 1;
      }
    }
    return target;
  }
}
