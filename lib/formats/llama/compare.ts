// The first half of encoding: finds what a child has in common with its parent.

import { findAppendix } from './appendix';
import { type ByteRange, equalBytes } from './bytes';
import type { Plane } from './cache-reader';
import { deltaLength, hasDeltaMagic } from './header';
import { Malformed } from './malformed';
import { matchStreams, type StreamMatch } from './match';
import { PlanWriter } from './plan';
import { Runs } from './runs';
import { byteLength, forEachShared, type Section, tilesOf } from './section';
import { parseState, type State } from './state';
import { type Advance, CHUNK_BYTES, type Source, type Steps } from './steps';

/** A range with a difference is halved until it is this short, and then checked cell by cell. */
const SCAN_BYTES = 512;

/** Bytes of unknown structure are shared in blocks of this size. */
const BLOCK_BYTES = 256;

export interface CompareOptions {
  minSavedBytes: number;
  cellExtBytes: number | undefined;
}

/** All that is needed to write a delta, whose size is already known. */
export interface Comparison {
  plan: Uint8Array;
  literalBytes: number;
  sharedBytes: number;
  deltaBytes: number;
}

/** Why there is no delta. */
export interface Refusal {
  reason: string;
  /** Whether an input is not a state at all, as opposed to the two having too little in common. */
  isBadInput: boolean;
}

/** Advances by no more than the child's size. */
export function* compareStates(
  child: Source,
  parent: Source,
  { minSavedBytes, cellExtBytes }: CompareOptions,
  advance: Advance,
): Steps<Comparison | Refusal> {
  const childState = yield* parseInput('child', child, cellExtBytes);
  if ('reason' in childState) return childState;
  const parentState = yield* parseInput('parent', parent, cellExtBytes);
  if ('reason' in parentState) return parentState;
  const matches = matchStreams(childState, parentState);
  if (!matches) return notWorthIt('the parent repeats a position, as a prompt with an image does');

  const comparer = new Comparer(child, parent, advance);
  yield* comparer.shareCommonStart(childState.tokens, parentState.tokens);
  for (const match of matches) yield* comparer.shareStream(match);
  yield* comparer.shareAppendix(childState, parentState, cellExtBytes);

  const plan = comparer.plan.finish(child.size);
  const { literalBytes, sharedBytes } = comparer.plan;
  if (sharedBytes === 0) return notWorthIt('the states have no K or V row in common');
  const deltaBytes = deltaLength(plan.length, literalBytes);
  const savedBytes = child.size - deltaBytes;
  if (savedBytes < minSavedBytes) {
    return notWorthIt(`it would save ${savedBytes} bytes, and the least is ${minSavedBytes}`);
  }
  return { plan, literalBytes, sharedBytes, deltaBytes };
}

function notWorthIt(reason: string): Refusal {
  return { reason, isBadInput: false };
}

function* parseInput(role: string, source: Source, cellExtBytes?: number): Steps<State | Refusal> {
  const state = (yield* hasDeltaMagic(source))
    ? new Malformed('it is already a delta')
    : yield* parseState(source, cellExtBytes);
  if (!(state instanceof Malformed)) return state;
  return { reason: `the ${role} is not a llama.cpp state: ${state.message}`, isBadInput: true };
}

class Comparer {
  readonly plan = new PlanWriter();

  constructor(
    private readonly child: Source,
    private readonly parent: Source,
    private readonly advance: Advance,
  ) {}

  /** Tokens and cell tables of a continuation begin as the parent's do. */
  *shareCommonStart(own: ByteRange, parents: ByteRange): Steps<void> {
    const limit = Math.min(own.end - own.offset, parents.end - parents.offset);
    let common = 0;
    while (common < limit) {
      const length = Math.min(CHUNK_BYTES, limit - common);
      const a = yield* this.child.read(own.offset + common, length);
      const b = yield* this.parent.read(parents.offset + common, length);
      if (!equalBytes(a, 0, b, 0, length)) {
        common += a.findIndex((byte, at) => byte !== b[at]);
        break;
      }
      common += length;
    }
    this.plan.copy(own.offset, parents.offset, common);
  }

  *shareStream(match: StreamMatch): Steps<void> {
    yield* this.shareCommonStart(match.child, match.parent);
    for (const side of ['keys', 'values'] as const) {
      for (const [layer, plane] of match.child[side].entries()) {
        const parentPlane = match.parent[side].at(layer);
        if (!parentPlane || !haveSameShape(plane, parentPlane)) continue;
        yield* this.shareEqualRows(plane.offset, {
          lines: plane.lines,
          cells: match.child.cells,
          unitBytes: plane.unitBytes,
          parentOffset: parentPlane.offset,
          parentCells: match.parent.cells,
          runs: match.runs,
        });
      }
    }
  }

  /** A checkpoint is compared with the parent's at the same token, and a draft with its draft. */
  *shareAppendix(own: State, parents: State, cellExtBytes?: number): Steps<void> {
    const { appendages } = yield* findAppendix(this.parent, parents.tailOffset);
    const unused = new Map(appendages.map(({ tokens, states }) => [tokens, states]));
    for (const { tokens, states } of (yield* findAppendix(this.child, own.tailOffset)).appendages) {
      for (const [i, parentState] of (unused.get(tokens) ?? []).entries()) {
        yield* this.shareInnerState(states[i], parentState, cellExtBytes);
      }
      unused.delete(tokens);
    }
  }

  /** Its rows are matched by position. The rest, such as recurrent state, is matched by offset. */
  private *shareInnerState(own: ByteRange, parents: ByteRange, cellExtBytes?: number): Steps<void> {
    const child = yield* parseState(upTo(this.child, own.end), cellExtBytes, own.offset);
    const parent = yield* parseState(upTo(this.parent, parents.end), cellExtBytes, parents.offset);
    if (child instanceof Malformed || parent instanceof Malformed) {
      return yield* this.shareBlocks(own, parents);
    }
    for (const match of matchStreams(child, parent) ?? []) yield* this.shareStream(match);
    yield* this.shareBlocks(
      { ...own, offset: child.tailOffset },
      { ...parents, offset: parent.tailOffset },
    );
  }

  private *shareBlocks(own: ByteRange, parents: ByteRange): Steps<void> {
    const length = Math.min(own.end - own.offset, parents.end - parents.offset);
    const cells = Math.floor(length / BLOCK_BYTES);
    if (cells === 0) return;
    yield* this.shareEqualRows(own.offset, {
      lines: 1,
      cells,
      unitBytes: BLOCK_BYTES,
      parentOffset: parents.offset,
      parentCells: cells,
      runs: new Runs().add(0, 0, cells),
    });
  }

  private *shareEqualRows(offset: number, candidate: Section): Steps<void> {
    this.plan.plane(offset, { ...candidate, runs: yield* this.equalRows(offset, candidate) });
  }

  /** Those of the section's shared cells that really equal the parent's, in every line. */
  private *equalRows(offset: number, section: Section): Steps<Runs> {
    const { cells, unitBytes, runs } = section;
    let isChanged: Uint8Array | undefined;
    for (const tile of tilesOf(section)) {
      this.advance(byteLength(tile));
      if (tile.runs.total === 0) continue;
      const own = yield* this.child.read(offset + tile.offset, byteLength(tile));

      const markChanges = (at: number, parents: Uint8Array, parentAt: number, length: number) => {
        if (equalBytes(own, at, parents, parentAt, length)) return;
        if (length > Math.max(unitBytes, SCAN_BYTES)) {
          const half = Math.floor(length / unitBytes / 2) * unitBytes;
          markChanges(at, parents, parentAt, half);
          markChanges(at + half, parents, parentAt + half, length - half);
          return;
        }
        isChanged ??= new Uint8Array(cells);
        let cell = tile.firstCell + ((at / unitBytes) % tile.cells);
        for (let i = 0; i < length; i += unitBytes, cell++) {
          if (isChanged[cell] || equalBytes(own, at + i, parents, parentAt + i, unitBytes))
            continue;
          isChanged[cell] = 1;
        }
      };
      yield* forEachShared(tile, this.parent, markChanges);
    }
    return isChanged ? runs.filter((cell) => !isChanged?.[cell]) : runs;
  }
}

function upTo(source: Source, size: number): Source {
  return { size, read: (offset, length) => source.read(offset, length) };
}

function haveSameShape(a: Plane, b: Plane): boolean {
  return a.type === b.type && a.lines === b.lines && a.unitBytes === b.unitBytes;
}
