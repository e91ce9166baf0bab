import { types } from 'node:util';
import * as check from '../util/check';
import { expected, messageOf, MetalKVError } from '../util/errors';

export type Fields = Readonly<Record<string, unknown>>;

/**
 * Python writes these three words for numbers that JSON lacks. Strings match so as to be skipped, and
 * so does one that never ends, which would otherwise be scanned again from each quote in it.
 */
const STRING_OR_NON_FINITE = /"(?:[^"\\]|\\.)*"?|-?\bInfinity\b|\bNaN\b/g;

/** The fields of a config, given as an object, or as the text or the bytes of its file. */
export function parseConfig(config: unknown): Fields {
  const source = types.isUint8Array(config) ? decode(config) : config;
  return checkFields('config', typeof source === 'string' ? parseJson(source) : source);
}

export function checkFields(name: string, value: unknown): Fields {
  if (check.isPlainObject(value)) return value;
  throw expected(name, 'an object', value);
}

/** Windows tools save UTF-16, with a byte order mark. */
function decode(bytes: Uint8Array): string {
  const mark = (bytes[0] << 8) | bytes[1];
  const encoding = mark === 0xfffe ? 'utf-16le' : mark === 0xfeff ? 'utf-16be' : 'utf-8';
  return new TextDecoder(encoding).decode(bytes);
}

function parseJson(source: string): unknown {
  const text = source.replace(/^\uFEFF/, '');
  if (!text.trimStart().startsWith('{')) {
    throw expected('config', 'the contents of a config.json, which begin with {,', text);
  }
  try {
    // As strings they parse, and are refused by name if a cache depends on one.
    return JSON.parse(text.replace(STRING_OR_NON_FINITE, (m) => (m[0] === '"' ? m : `"${m}"`)));
  } catch (cause) {
    const message = `The config is not valid JSON: ${messageOf(cause)}`;
    throw new MetalKVError('ERR_INVALID_ARGUMENT', message, { cause });
  }
}
