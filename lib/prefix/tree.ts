import type { Page } from '../memory/page';
import type { Reclaimer } from '../memory/pool';
import { Tally } from '../memory/tally';
import { Image } from '../sequence/image';
import { SharedImage } from '../sequence/shared-image';
import { roundDown, roundUp } from '../util/numbers';
import { Aged, AgeOrder } from './age-order';
import { Chain, isBetter } from './chain';
import type { Passage } from './passage';
import type { PrefixMatch, Prompt } from './prompt';
import type { Scheme } from './scheme';

/** The most pages of a layer in one piece. Splitting an edge, or one eviction, costs no more. */
const PIECE_PAGES = 64;

/** The windows and recurrent states at a node's end. They age and are evicted apart from it. */
class Checkpoint extends Aged {
  constructor(
    readonly of: Node,
    readonly shared: SharedImage,
  ) {
    super();
  }
}

/** An edge of the tree with the node at its end. */
class Node extends Aged {
  /** By the label of their first position. */
  readonly children = new Map<number | string, Node>();
  checkpoint: Checkpoint | undefined;

  constructor(
    readonly scheme: Scheme,
    public parent: Node | Root,
    public passage: Passage,
    /** Adjacent images, which have the edge's ranges. */
    public pieces: SharedImage[],
  ) {
    super();
  }

  get label(): number | string {
    return this.passage.labelAt(this.passage.start);
  }

  /** Whether no prompt can go on from it, or from anywhere below it. */
  get isUseless(): boolean {
    return this.children.size === 0 && this.scheme.needsCheckpoints && !this.checkpoint;
  }
}

/** The tree of one scheme and salt. */
interface Root {
  readonly key: string;
  readonly children: Node['children'];
}

/**
 * Radix trees over prompts, whose edges hold images, with one least-recently-used order. All that it
 * holds can be evicted at any time: whoever relies on a path takes a `Chain` of it.
 */
export class PrefixTree implements Reclaimer {
  entries = 0;
  evictions = 0;
  private readonly roots = new Map<string, Root>();
  /** Oldest first. A node always comes before its parent, so the first node is a leaf. */
  private readonly byAge = new AgeOrder<Node | Checkpoint>();
  private readonly holds = new Tally();

  constructor(private readonly maxBytes: number) {}

  /** Of the pages that it holds, each counted once. */
  get bytes(): number {
    return this.holds.bytes;
  }

  /** `reusable` is at most `limit`, which is not inside a medium. */
  match(scheme: Scheme, prompt: Prompt, limit: number): PrefixMatch {
    const { path, matched } = this.walk(prompt.passage, scheme.keyOf(prompt));
    const end = Math.min(matched, limit);
    if (!scheme.needsCheckpoints) return { matched, reusable: end };
    return { matched, reusable: lastCheckpoint(path, end)?.of.passage.end ?? 0 };
  }

  /** What it has of a prompt's first `limit` tokens. The caller releases it. */
  chainOf(scheme: Scheme, prompt: Prompt, limit: number): Chain {
    const { path, matched } = this.walk(prompt.passage.slice(0, limit), scheme.keyOf(prompt));
    const chain = new Chain(scheme, prompt);
    for (const { pieces } of path) for (const piece of pieces) chain.addPiece(piece);
    chain.cut(matched);
    const checkpoint = scheme.needsCheckpoints
      ? lastCheckpoint(path, matched)
      : path.at(-1)?.checkpoint;
    if (checkpoint && checkpoint.shared.image.end > matched) {
      chain.addExactCopies(checkpoint.shared.image);
    } else if (checkpoint) chain.addCheckpoint(checkpoint.shared);
    return chain;
  }

  /**
   * How many of a prompt's first `length` tokens it would keep: the longest usable beginning that
   * fits. A checkpoint that does not fit would only push out the earlier ones that do.
   */
  roomFor(scheme: Scheme, { passage }: Prompt, length: number): number {
    const fitting = scheme.longestWithin(this.maxBytes, length);
    return scheme.needsCheckpoints && fitting < length ? 0 : passage.outsideMedia(fitting);
  }

  /** Adds what it lacks of a chain's reusable tokens, and marks them as just used. */
  insert(chain: Chain): void {
    const { scheme, prompt } = chain;
    const end = this.roomFor(scheme, prompt, chain.reusable);
    if (end === 0) return;
    const checkpoint = chain.checkpointAt(end);
    const key = scheme.keyOf(prompt);
    const { path, matched } = this.walk(prompt.passage.slice(0, end), key);
    let last = path.at(-1);
    if (last && matched < last.passage.end && (matched < end || checkpoint)) {
      last = path[path.length - 1] = this.split(last, matched);
    }
    if (matched < end) this.joinPages(path, chain, matched);
    // Only a checkpoint or a branch needs a node, so a plain conversation stays one edge.
    if (!last || (matched < end && (checkpoint || last.children.size > 0))) {
      const passage = prompt.passage.slice(matched, end);
      last = this.add(new Node(scheme, last ?? this.rootOf(key), passage, []));
      path.push(last);
    }
    if (matched < end) this.extend(last, chain, end);
    if (checkpoint && isBetter(checkpoint, last.checkpoint?.shared)) {
      this.dropCheckpoint(last);
      last.checkpoint = new Checkpoint(last, this.hold(checkpoint.retain()));
    }
    for (const entry of [last.checkpoint, ...path.reverse()]) if (entry) this.byAge.touch(entry);
    while (this.bytes > this.maxBytes) this.evict(this.bytes - this.maxBytes);
  }

  /** Forgets a prompt's state from a position on, with all that follows from it. */
  delete(scheme: Scheme, prompt: Prompt, from: number): void {
    const { path, matched } = this.walk(prompt.passage, scheme.keyOf(prompt));
    const node = matched > from && path.find(({ passage }) => passage.end > from);
    if (node) this.cut(node, from);
  }

  evictOne(): boolean {
    if (this.entries === 0) return false;
    this.evict(Infinity);
    return true;
  }

  clear(): void {
    for (const root of this.roots.values()) this.removeChildren(root);
    this.roots.clear();
  }

  /** The nodes that a passage from 0 enters. It may leave the last of them before its end. */
  private walk(passage: Passage, key: string): { path: Node[]; matched: number } {
    const path: Node[] = [];
    let matched = 0;
    for (let above: Node | Root | undefined = this.roots.get(key); matched < passage.end;) {
      const node: Node | undefined = above?.children.get(passage.labelAt(matched));
      if (!node) break;
      path.push(node);
      matched = node.passage.sharedEnd(passage);
      above = matched === node.passage.end ? node : undefined;
    }
    return { path, matched };
  }

  private rootOf(key: string): Root {
    const root = this.roots.get(key) ?? { key, children: new Map() };
    this.roots.set(key, root);
    return root;
  }

  private add(node: Node): Node {
    node.parent.children.set(node.label, node);
    this.entries++;
    return node;
  }

  /** Brings a leaf up to `end`. Its last piece is made anew, so that pieces stay few. */
  private extend(leaf: Node, chain: Chain, end: number): void {
    const { passage, pieces, scheme } = leaf;
    const span = PIECE_PAGES * scheme.bare.context.pageTokens;
    const old = pieces.pop();
    for (let at = old?.image.start ?? passage.start, next; at < end; at = next) {
      next = Math.min(end, roundUp(at + 1, span));
      pieces.push(this.hold(new SharedImage(chain.ranges(at, next))));
    }
    if (old) this.drop(old);
    leaf.passage = chain.prompt.passage.slice(passage.start, end).copy();
  }

  /**
   * A cache that went on from the middle of a page has made a copy of it. The path moves to that
   * copy too, or a conversation would hold one half-filled page for each of its turns.
   */
  private joinPages(path: readonly Node[], chain: Chain, position: number): void {
    const pageStart = roundDown(position, chain.scheme.bare.context.pageTokens);
    const [ranges] = chain.imagesOver(position, position + 1);
    const onMove = (from: Page, to: Page): void => {
      this.holds.count(to, 1);
      this.holds.count(from, -1);
    };
    for (let i = path.length - 1; i >= 0 && path[i].passage.end > pageStart; i--) {
      const { pieces, checkpoint } = path[i];
      pieces[pieces.length - 1].moveTail(ranges, position, onMove);
      if (chain.checkpoint) checkpoint?.shared.moveTail(chain.checkpoint.image, position, onMove);
    }
  }

  /** Puts a new node above `node`, and returns it. `node` keeps its end and its age. */
  private split(node: Node, at: number): Node {
    const { scheme, parent, passage } = node;
    const after = this.splitPieces(node, at);
    const upper = this.add(
      new Node(scheme, parent, passage.slice(passage.start, at).copy(), node.pieces),
    );
    node.parent = upper;
    node.passage = passage.slice(at, passage.end).copy();
    node.pieces = after;
    upper.children.set(node.label, node);
    return upper;
  }

  /** Leaves a node the pieces before `at`, and gives the others. */
  private splitPieces({ pieces }: Node, at: number): SharedImage[] {
    const after = pieces.splice(pieces.findIndex(({ image }) => image.end > at));
    const [piece] = after;
    const { image } = piece;
    if (image.start === at) return after;
    pieces.push(this.hold(new SharedImage(Image.rangesOf([image], image.start, at))));
    after[0] = this.hold(new SharedImage(Image.rangesOf([image], at, image.end)));
    this.drop(piece);
    return after;
  }

  /** Gives up the oldest checkpoint, or the end of the oldest leaf: `bytes`, or at most a piece. */
  private evict(bytes: number): void {
    const { oldest } = this.byAge;
    this.evictions++;
    if (oldest instanceof Node) {
      const { scheme, passage, pieces } = oldest;
      const fitting = scheme.longestWithin(scheme.bytesAt(passage.end) - bytes, passage.end);
      this.cut(
        oldest,
        passage.outsideMedia(Math.max(fitting, pieces[pieces.length - 1].image.start)),
      );
    } else {
      this.dropCheckpoint(oldest.of);
      this.prune(oldest.of);
    }
  }

  /** Removes all that a node has from `at` on, and all below it. */
  private cut(node: Node, at: number): void {
    this.removeChildren(node);
    if (at === node.passage.start) {
      this.remove(node);
      return this.prune(node.parent);
    }
    this.dropCheckpoint(node);
    for (const piece of this.splitPieces(node, at)) this.drop(piece);
    node.passage = node.passage.slice(node.passage.start, at);
    this.prune(node);
  }

  /** Removes a node if it is useless, and so on upward. */
  private prune(from: Node | Root): void {
    let node = from;
    for (; node instanceof Node && node.isUseless; node = node.parent) this.remove(node);
    if (!(node instanceof Node) && node.children.size === 0) this.roots.delete(node.key);
  }

  private removeChildren({ children }: Node | Root): void {
    const doomed = [...children.values()];
    for (let node; (node = doomed.pop());) {
      for (const child of node.children.values()) doomed.push(child);
      this.remove(node);
    }
  }

  private remove(node: Node): void {
    this.dropCheckpoint(node);
    for (const piece of node.pieces) this.drop(piece);
    node.parent.children.delete(node.label);
    this.byAge.delete(node);
    this.entries--;
  }

  private dropCheckpoint(node: Node): void {
    if (!node.checkpoint) return;
    this.drop(node.checkpoint.shared);
    this.byAge.delete(node.checkpoint);
    node.checkpoint = undefined;
  }

  /** Takes over a share of an image. */
  private hold(shared: SharedImage): SharedImage {
    for (const page of shared.image.pages()) this.holds.count(page, 1);
    return shared;
  }

  private drop(shared: SharedImage): void {
    for (const page of shared.image.pages()) this.holds.count(page, -1);
    shared.release();
  }
}

/** The last checkpoint along a path that lies at `end` or before. */
function lastCheckpoint(path: readonly Node[], end: number): Checkpoint | undefined {
  return path.findLast(({ checkpoint, passage }) => checkpoint && passage.end <= end)?.checkpoint;
}
