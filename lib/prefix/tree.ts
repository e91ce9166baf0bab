import type { Page } from '../memory/page';
import type { Reclaimer } from '../memory/pool';
import type { Image, LayerImage } from '../sequence/image';

/** An edge of the tree with the node at its end. A root has no tokens and no image. */
class Node {
  /** By their first token. */
  readonly children = new Map<number, Node>();
  /** Its windows and recurrent states, which age and are evicted apart from its range. */
  readonly checkpoint = { of: this as Node };
  /** While above 0, a restore is relying on it. */
  pins = 0;

  constructor(
    public parent: Node | Root,
    public tokens: Uint32Array,
    public image: Image,
  ) {}
}

/** The tree of one geometry and salt. */
interface Root {
  readonly key: string;
  readonly children: Map<number, Node>;
}

/** Where a prompt runs in a tree. */
export interface Lookup {
  /** How many of its tokens the tree has. */
  matched: number;
  /** How many of those every layer can go on from. */
  reusable: number;
  /** The nodes that hold the reusable tokens. */
  path: Node[];
}

const canResume = (image: Image, position: number): boolean =>
  image.layers.every((layer) => !layer.isCheckpoint || layer.canResume(position));

const windowsOf = (image: Image): LayerImage[] =>
  image.layers.filter((layer) => layer.isCheckpoint);

/** `[start, end)` of an image. Windows are of no use unless every layer has its own. */
function slice(image: Image, start: number, end: number): Image {
  const resumable = canResume(image, end);
  return image.derive(start, end, (layer) =>
    layer.isCheckpoint && !resumable ? layer.empty() : layer.slice(start, end),
  );
}

/** Radix trees over tokens, whose edges hold images, with one least-recently-used order. */
export class PrefixTree implements Reclaimer {
  /** Of the pages that it holds, each counted once. */
  bytes = 0;
  entries = 0;
  evictions = 0;
  private readonly roots = new Map<string, Root>();
  /** Oldest first. A node always comes before its parent, so the first node is a leaf. */
  private readonly byAge = new Set<Node | Node['checkpoint']>();
  private readonly holds = new Map<Page, number>();

  lookUp(key: string, tokens: Uint32Array, limit: number): Lookup {
    const { path, matched } = this.walk(key, tokens);
    for (let node; (node = path.at(-1)); path.pop()) {
      const reusable = Math.min(node.image.end, matched, limit);
      if (reusable > node.image.start && canResume(node.image, reusable)) {
        return { matched, reusable, path };
      }
    }
    return { matched, reusable: 0, path };
  }

  /** Adds what it lacks of `image`, which stays the caller's. It must have the tokens before that. */
  insert(key: string, allTokens: Uint32Array, image: Image): void {
    const tokens = allTokens.subarray(0, image.end);
    const { path, matched } = this.walk(key, tokens);
    const last = path.at(-1);
    if (last && matched < last.image.end) path[path.length - 1] = this.split(last, matched);
    for (const node of path) this.addCheckpoint(node, image);
    if (matched < image.end) {
      const parent = path.at(-1) ?? this.rootOf(key);
      path.push(this.add(parent, tokens.slice(matched), slice(image, matched, image.end)));
    }
    this.touch(path);
  }

  /** Marks a path as just used, and the checkpoint at its end. */
  touch(path: readonly Node[]): void {
    const last = path.at(-1);
    if (last && this.byAge.delete(last.checkpoint)) this.byAge.add(last.checkpoint);
    for (const node of path.toReversed()) {
      this.byAge.delete(node);
      this.byAge.add(node);
    }
  }

  /** Keeps a path from eviction until the result is called. */
  pin(path: readonly Node[]): () => void {
    const last = path.at(-1) ?? { pins: 0 };
    last.pins++;
    return () => last.pins--;
  }

  evictOne(): boolean {
    for (const entry of this.byAge) {
      const node = entry instanceof Node ? entry : entry.of;
      if (node.pins > 0 || (entry === node && node.children.size > 0)) continue;
      if (node.children.size > 0) this.dropCheckpoint(node);
      else this.prune(node);
      this.evictions++;
      return true;
    }
    return false;
  }

  clear(): void {
    for (const entry of this.byAge) if (entry instanceof Node) entry.image.release();
    this.byAge.clear();
    this.roots.clear();
    this.holds.clear();
    this.bytes = this.entries = 0;
  }

  /** The nodes that `tokens` enter; they may leave the last of them before its end. */
  private walk(key: string, tokens: Uint32Array): { path: Node[]; matched: number } {
    const path: Node[] = [];
    let matched = 0;
    let node = this.roots.get(key)?.children.get(tokens[0]);
    while (node) {
      path.push(node);
      const edge = node.tokens;
      let same = 0;
      const most = Math.min(edge.length, tokens.length - matched);
      while (same < most && edge[same] === tokens[matched + same]) same++;
      matched += same;
      node = same === edge.length ? node.children.get(tokens[matched]) : undefined;
    }
    return { path, matched };
  }

  private rootOf(key: string): Root {
    const root = this.roots.get(key) ?? { key, children: new Map<number, Node>() };
    this.roots.set(key, root);
    return root;
  }

  private add(parent: Node | Root, tokens: Uint32Array, image: Image): Node {
    const node = new Node(parent, tokens, image);
    parent.children.set(tokens[0], node);
    this.count(image.layers, 1);
    if (windowsOf(image).some(({ rows }) => rows.length > 0)) this.byAge.add(node.checkpoint);
    this.entries++;
    return node;
  }

  /** Puts a new node above `node`, and returns it. `node` keeps its end, its age and its pins. */
  private split(node: Node, at: number): Node {
    const { image, tokens, parent } = node;
    const cut = at - image.start;
    const upper = this.add(parent, tokens.slice(0, cut), slice(image, image.start, at));
    node.parent = upper;
    node.tokens = tokens.slice(cut);
    node.image = slice(image, at, image.end);
    upper.children.set(node.tokens[0], node);
    this.count(node.image.layers, 1);
    this.drop(image.layers);
    return upper;
  }

  private addCheckpoint(node: Node, source: Image): void {
    const { start, end, layers } = node.image;
    if (canResume(node.image, end) || !canResume(source, end)) return;
    layers.forEach((layer, i) => {
      if (layer.isCheckpoint) layers[i] = source.layers[i].slice(start, end);
    });
    this.count(windowsOf(node.image), 1);
    this.byAge.add(node.checkpoint);
  }

  private dropCheckpoint(node: Node): void {
    this.drop(windowsOf(node.image));
    this.byAge.delete(node.checkpoint);
  }

  /** Removes a leaf, and the nodes above it that this leaves with nothing to restore. */
  private prune(leaf: Node): void {
    let node: Node | Root = leaf;
    do {
      this.drop(node.image.layers);
      this.byAge.delete(node);
      this.byAge.delete(node.checkpoint);
      this.entries--;
      node.parent.children.delete(node.tokens[0]);
      node = node.parent;
    } while (node instanceof Node && isUseless(node));
    if (!(node instanceof Node) && node.children.size === 0) this.roots.delete(node.key);
  }

  private drop(layers: readonly LayerImage[]): void {
    this.count(layers, -1);
    for (const layer of layers) layer.release();
  }

  private count(layers: readonly LayerImage[], change: 1 | -1): void {
    for (const page of layers.flatMap((layer) => layer.pages())) {
      const before = this.holds.get(page) ?? 0;
      const after = before + change;
      if (after > 0) this.holds.set(page, after);
      else this.holds.delete(page);
      if (before === 0 || after === 0) this.bytes += change * page.shape.bytes;
    }
  }
}

function isUseless({ children, pins, image }: Node): boolean {
  return children.size === 0 && pins === 0 && !canResume(image, image.end);
}
