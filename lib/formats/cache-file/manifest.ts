// What a cache file says about its cache, in the metadata of its header. See docs/formats.md.

import { crc32 } from 'node:zlib';
import { MAX_POSITION } from '../../device/dtype';
import { specsOf } from '../../models/description';
import { checkModelOptions } from '../../models/model';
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
  modelsOf,
  type Tree,
} from '../contents';
import { layoutOf } from '../mlx/layout';
import { metadataUnder } from '../options';
import { entriesOf, type Header, parseJson } from '../safetensors';
import { checkingHeader, readExactly, refusal, type Source } from '../source';

const NEWEST_VERSION = 2;
/** The options that version 2 added. A file leaves them out while they have these values. */
const ADDED_OPTIONS = new Map<string, unknown>([
  ['rotate', false],
  ['exactTokens', 0],
  ['chunkSize', undefined],
]);
export const USER_PREFIX = 'user.';

const VERSION_KEY = 'metal-kv.version';
const MANIFEST_KEY = 'metal-kv.cache';
/** Apart from the manifest, so that a release that does not know it can still read most models. */
const MODELS_KEY = 'metal-kv.models';

export interface LayerRecord extends Blueprint {
  /** The most tokens that a row may have, if there is a bound. */
  readonly bound?: number;
  /** For a sliding window, each row's oldest position past the sinks. */
  readonly oldest?: readonly number[];
  /** With exact tokens, each row's oldest position that has a copy. */
  readonly oldestExact?: readonly number[];
}

export interface Manifest {
  /** Each row's fill, which is the same in every layer. */
  readonly lengths: readonly number[];
  /** If a `discard` has moved tokens: where those begin in each row, or the row's fill. */
  readonly shiftedFrom?: readonly number[];
  readonly layers: Tree<LayerRecord>;
  readonly models?: Contents['models'];
}

/** A manifest, with what else its file's header says. */
export interface FileManifest extends Manifest {
  readonly version: number;
  readonly metadata: Record<string, string>;
}

/** It names the oldest version that can hold the contents, so that older releases read what they can. */
export function manifestEntries(contents: Contents): [string, string][] {
  const { fills } = leavesOf(contents.layers)[0];
  const isShifted = fills.some(({ shiftedFrom }) => shiftedFrom !== undefined);
  const manifest: Manifest = {
    lengths: fills.map(({ length }) => length),
    shiftedFrom: isShifted ? fills.map((fill) => fill.shiftedFrom ?? fill.length) : undefined,
    layers: mapTree(contents.layers, recordOf),
  };
  const hasAddedOption = leavesOf(manifest.layers).some(({ options }) =>
    Object.keys(options).some((key) => ADDED_OPTIONS.has(key)),
  );
  const { models = [] } = contents;
  const hasLayerMap = models.some(({ decoderLayers }) => decoderLayers);
  const entries: [string, string][] = [
    [VERSION_KEY, isShifted || hasAddedOption || hasLayerMap ? '2' : '1'],
    [MANIFEST_KEY, JSON.stringify(manifest)],
  ];
  const hasOptions = models.some((options) => Object.keys(options).length > 0);
  return hasOptions ? [...entries, [MODELS_KEY, JSON.stringify(models)]] : entries;
}

function recordOf({ kind, options, bound, spec, fills, exactFills }: LayerContents): LayerRecord {
  const telling = Object.entries(options).filter(
    ([key, value]) => value !== ADDED_OPTIONS.get(key),
  );
  return {
    kind,
    options: Object.fromEntries(telling),
    bound,
    oldest: spec.retention.kind === 'window' ? fills.map(({ oldest }) => oldest) : undefined,
    oldestExact: exactFills?.map(({ oldest }) => oldest),
  };
}

/** The layers that a manifest describes. It checks their options, and what each row holds. */
export function layersOf(manifest: Manifest): Tree<LayerContents> {
  const { lengths, shiftedFrom } = manifest;
  checkPerRow('shiftedFrom', shiftedFrom ?? lengths, lengths);
  const longest = lengths.reduce((most, length) => Math.max(most, length), 0);
  let planes = 0;
  return mapTree(manifest.layers, (record): LayerContents => {
    const layer = describe(record);
    const { spec, exact } = layer;
    for (const each of specsOf(layer))
      checkRowCount((planes += each.planes.length), lengths.length);
    checkPerRow('oldest', record.oldest, spec.retention.kind === 'window' ? lengths : undefined);
    checkPerRow('oldestExact', record.oldestExact, exact && lengths);
    const bound = record.bound && check.integer('bound', record.bound, 1, spec.maxTokens);
    if (bound && longest > bound)
      throw expected('lengths', `rows within the bound of ${bound}`, longest);
    return {
      ...layer,
      bound,
      fills: fillsOf(spec, record.oldest, manifest),
      exactFills: exact && fillsOf(exact, record.oldestExact, manifest),
    };
  });
}

/** A list has to be there exactly if `rows` is, and be as long. */
function checkPerRow(name: string, list?: readonly number[], rows?: readonly number[]): void {
  if (list?.length === rows?.length) return;
  throw expected(name, rows ? 'a position for each row' : 'nothing', list);
}

function fillsOf(
  { retention }: LayerSpec,
  oldest: readonly number[] | undefined,
  { lengths, shiftedFrom }: Manifest,
): Fill[] {
  return lengths.map((length, row) => {
    const least = retention.oldestAt(length);
    const shifted = shiftedFrom?.[row] ?? length;
    return {
      length,
      oldest: check.integer('oldest', oldest?.[row] ?? least, least, length),
      shiftedFrom: shifted < length ? shifted : undefined,
    };
  });
}

export function isCacheFile({ metadata }: Header): boolean {
  return metadata.has(VERSION_KEY) || metadata.has(MANIFEST_KEY);
}

/** Reads the checksum that follows the header, and only then believes what the header says. */
export async function readManifest(source: Source, header: Header): Promise<FileManifest> {
  if (!isCacheFile(header)) {
    const reason = layoutOf(header.metadata)
      ? "it is an mlx-lm prompt cache; use loadMlxPromptCache from 'metal-kv/mlx'"
      : 'it is a safetensors file, but saveCache did not write it';
    throw refusal(source, reason, 'ERR_INCOMPATIBLE');
  }
  const checksum = await readExactly(source, Buffer.alloc(4), "the header's checksum");
  const intact = checksum.readUInt32LE() === crc32(header.bytes);
  const version = header.metadata.get(VERSION_KEY);
  if (Number(version) > NEWEST_VERSION) {
    const reason = `it has format version ${Number(version)}, and this release reads up to ${NEWEST_VERSION}`;
    const doubt = intact ? '' : ', unless its header is damaged';
    throw refusal(source, `${reason}: it needs a newer metal-kv${doubt}`, 'ERR_UNSUPPORTED');
  }
  if (!intact) throw refusal(source, 'its header is damaged: the checksum does not match');

  return checkingHeader(source, () => {
    check.oneOf(VERSION_KEY, version, ['1', '2']);
    const json = parseJson(MANIFEST_KEY, header.metadata.get(MANIFEST_KEY) ?? '');
    const given = check.options(MANIFEST_KEY, json, ['lengths', 'shiftedFrom', 'layers']);
    const layers = parseLayers(source, given.layers, 0);
    checkLayerCount(leavesOf(layers).length);
    return {
      version: Number(version),
      lengths: positions('lengths', given.lengths),
      shiftedFrom: optionalPositions('shiftedFrom', given.shiftedFrom),
      layers,
      models: parseModels(header.metadata.get(MODELS_KEY), layers),
      metadata: metadataUnder(header.metadata, USER_PREFIX),
    };
  });
}

function parseModels(text: string | undefined, layers: Tree<LayerRecord>): Contents['models'] {
  if (text === undefined) return undefined;
  const [json, models] = [parseJson(MODELS_KEY, text), modelsOf(layers)];
  if (!Array.isArray(json) || json.length !== models.length) {
    throw expected(MODELS_KEY, `the options of ${models.length} models`, json);
  }
  return models.map(({ length }, i) => checkModelOptions(json[i], length));
}

function positions(name: string, value: unknown): number[] {
  if (!Array.isArray(value) || value.length > MAX_BATCH) {
    throw expected(name, `at most ${MAX_BATCH} positions`, value);
  }
  return value.map((position) => check.integer(name, position, 0, MAX_POSITION));
}

function optionalPositions(name: string, value: unknown): number[] | undefined {
  return value === undefined ? undefined : positions(name, value);
}

function parseLayers(source: Source, node: unknown, depth: number): Tree<LayerRecord> {
  if (Array.isArray(node)) {
    checkDepth(depth);
    if (node.length === 0) throw expected('a model', 'at least one layer', node);
    return node.map((child) => parseLayers(source, child, depth + 1));
  }
  const given = check.options('a layer', node, [
    'kind',
    'options',
    'bound',
    'oldest',
    'oldestExact',
  ]);
  const kind = check.string('kind', given.kind);
  if (!Object.hasOwn(KINDS, kind)) {
    const reason = `it has a layer of kind ${show(kind)}, which needs a newer metal-kv`;
    throw refusal(source, reason, 'ERR_UNSUPPORTED');
  }
  return {
    kind: kind as Kind,
    options: Object.fromEntries(entriesOf('options', given.options)),
    bound: given.bound === undefined ? undefined : check.integer('bound', given.bound, 1),
    oldest: optionalPositions('oldest', given.oldest),
    oldestExact: optionalPositions('oldestExact', given.oldestExact),
  };
}
