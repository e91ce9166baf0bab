// What a cache file says about its cache, in the metadata of its header. See docs/formats.md.

import { crc32 } from 'node:zlib';
import { MAX_POSITION } from '../../device/dtype';
import { MAX_BATCH } from '../../sequence/layer';
import type { Fill } from '../../sequence/row';
import type { LayerSpec } from '../../sequence/spec';
import * as check from '../../util/check';
import { expected, show } from '../../util/errors';
import {
  type Blueprint,
  checkDepth,
  checkLayerCount,
  checkRowCount,
  type Contents,
  describe,
  type Kind,
  KINDS,
  type LayerContents,
  leavesOf,
  mapTree,
  type Tree,
} from '../contents';
import { layoutOf } from '../mlx/layout';
import { metadataUnder } from '../options';
import { entriesOf, type Header, parseJson } from '../safetensors';
import { checkingHeader, readExactly, refusal, type Source } from '../source';

export const VERSION = 1;
export const USER_PREFIX = 'user.';

const VERSION_KEY = 'metal-kv.version';
const MANIFEST_KEY = 'metal-kv.cache';

export interface LayerRecord extends Blueprint {
  /** The most tokens that a row may have, if there is a bound. */
  readonly bound?: number;
  /** For a sliding window, each row's oldest position past the sinks. */
  readonly oldest?: readonly number[];
}

export interface Manifest {
  /** Each row's fill, which is the same in every layer. */
  readonly lengths: readonly number[];
  readonly layers: Tree<LayerRecord>;
}

export function manifestEntries(contents: Contents): [string, string][] {
  const layers = mapTree(contents.layers, ({ kind, options, bound, spec, fills }): LayerRecord => {
    const oldest = spec.retention.kind === 'window' ? fills.map((fill) => fill.oldest) : undefined;
    return { kind, options, bound, oldest };
  });
  const lengths = leavesOf(contents.layers)[0].fills.map(({ length }) => length);
  const manifest: Manifest = { lengths, layers };
  return [
    [VERSION_KEY, String(VERSION)],
    [MANIFEST_KEY, JSON.stringify(manifest)],
  ];
}

/** The layers that a manifest describes. It checks their options, and what each row holds. */
export function layersOf({ layers, lengths }: Manifest): Tree<LayerContents> {
  let planes = 0;
  return mapTree(layers, (record): LayerContents => {
    const layer = describe(record);
    checkRowCount((planes += layer.spec.planes.length), lengths.length);
    const bound = record.bound && check.integer('bound', record.bound, 1, layer.spec.maxTokens);
    return { ...layer, bound, fills: fillsOf(layer.spec, record, lengths) };
  });
}

function fillsOf(
  { retention }: LayerSpec,
  { oldest }: LayerRecord,
  lengths: readonly number[],
): Fill[] {
  const isWindow = retention.kind === 'window';
  if (oldest?.length !== (isWindow ? lengths.length : undefined)) {
    throw expected('oldest', isWindow ? 'a position for each row' : 'nothing', oldest);
  }
  return lengths.map((length, row) => {
    const least = retention.oldestAt(length);
    return { length, oldest: check.integer('oldest', oldest?.[row] ?? least, least, length) };
  });
}

export function isCacheFile({ metadata }: Header): boolean {
  return metadata.has(VERSION_KEY) || metadata.has(MANIFEST_KEY);
}

/** Reads the checksum that follows the header, and only then believes what the header says. */
export async function readManifest(
  source: Source,
  header: Header,
): Promise<Manifest & { metadata: Record<string, string> }> {
  if (!isCacheFile(header)) {
    const reason = layoutOf(header.metadata)
      ? "it is an mlx-lm prompt cache; use loadMlxPromptCache from 'metal-kv/mlx'"
      : 'it is a safetensors file, but saveCache did not write it';
    throw refusal(source, reason, 'ERR_INCOMPATIBLE');
  }
  const checksum = await readExactly(source, Buffer.alloc(4), "the header's checksum");
  const intact = checksum.readUInt32LE() === crc32(header.bytes);
  const version = header.metadata.get(VERSION_KEY);
  if (Number(version) > VERSION) {
    const reason = `it has format version ${Number(version)}, and this release reads up to ${VERSION}`;
    const doubt = intact ? '' : ', unless its header is damaged';
    throw refusal(source, `${reason}: it needs a newer metal-kv${doubt}`, 'ERR_UNSUPPORTED');
  }
  if (!intact) throw refusal(source, 'its header is damaged: the checksum does not match');

  return checkingHeader(source, () => {
    check.oneOf(VERSION_KEY, version, [String(VERSION)]);
    const json = parseJson(MANIFEST_KEY, header.metadata.get(MANIFEST_KEY) ?? '');
    const given = check.options(MANIFEST_KEY, json, ['lengths', 'layers']);
    const layers = parseLayers(source, given.layers, 0);
    checkLayerCount(leavesOf(layers).length);
    return {
      lengths: positions('lengths', given.lengths),
      layers,
      metadata: metadataUnder(header.metadata, USER_PREFIX),
    };
  });
}

function positions(name: string, value: unknown): number[] {
  if (!Array.isArray(value) || value.length > MAX_BATCH) {
    throw expected(name, `at most ${MAX_BATCH} positions`, value);
  }
  return value.map((position) => check.integer(name, position, 0, MAX_POSITION));
}

function parseLayers(source: Source, node: unknown, depth: number): Tree<LayerRecord> {
  if (Array.isArray(node)) {
    checkDepth(depth);
    if (node.length === 0) throw expected('a model', 'at least one layer', node);
    return node.map((child) => parseLayers(source, child, depth + 1));
  }
  const given = check.options('a layer', node, ['kind', 'options', 'bound', 'oldest']);
  const kind = check.string('kind', given.kind);
  if (!Object.hasOwn(KINDS, kind)) {
    const reason = `it has a layer of kind ${show(kind)}, which needs a newer metal-kv`;
    throw refusal(source, reason, 'ERR_UNSUPPORTED');
  }
  return {
    kind: kind as Kind,
    options: Object.fromEntries(entriesOf('options', given.options)),
    bound: given.bound === undefined ? undefined : check.integer('bound', given.bound, 1),
    oldest: given.oldest === undefined ? undefined : positions('oldest', given.oldest),
  };
}
