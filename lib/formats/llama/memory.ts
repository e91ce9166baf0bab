// The codec over bytes in memory.

import * as check from '../../util/check';
import { expected, MetalKVError } from '../../util/errors';
import {
  checkBytes,
  checkCellExtBytes,
  checkEncodeOptions,
  checkParentId,
  ENCODE_OPTIONS,
  type EncodeOptions,
  type InspectOptions,
} from './arguments';
import { allocate } from './bytes';
import { compareStates } from './compare';
import { openDelta, verifyDelta, verifyParent, writeState } from './decode';
import { writeDelta } from './encode';
import { hasDeltaMagic, readHeader } from './header';
import { inspect, type Inspection } from './inspect';
import { ignoreProgress, memorySink, memorySource, runSync } from './steps';

/** The state that a delta refers to. */
export interface Parent {
  /** Your own name for it, an unsigned 64-bit integer. The delta records it. */
  id: number | bigint;
  /** Its bytes, as llama.cpp wrote them. */
  state: Uint8Array;
}

/** A child, stored against its parent. */
export interface EncodedDelta {
  /** What to keep in place of the child. */
  delta: Uint8Array;
  /** The K and V bytes taken from the parent. */
  sharedBytes: number;
}

/** Options for `decodeDelta`. */
export interface DecodeOptions {
  /**
   * Memory to reuse, at least as long as the state, since filling gigabytes of new memory takes
   * longer than decoding does. The result is a view of its start. If the call throws, it is
   * untouched.
   */
  out?: Uint8Array | undefined;
}

/**
 * Stores a llama.cpp sequence state, the child, as a delta against another one, usually its prefix.
 * It gives `null` if the child is better kept whole: the delta would share no row or save less than
 * `minSavedBytes`, the parent repeats a position, or an input is not a state (see `inspectState`).
 *
 * @example
 * ```ts
 * const [system, chat] = [readFileSync('system.bin'), readFileSync('chat.bin')];
 * const stored = encodeDelta(chat, { id: 0, state: system }, { minSavedBytes: 0 })?.delta ?? chat;
 * console.log(stored.length < chat.length); // true
 * ```
 */
export function encodeDelta(
  child: Uint8Array,
  parent: Parent,
  options?: EncodeOptions,
): EncodedDelta | null {
  const source = memorySource(checkBytes('child', child));
  const base = checkParent(parent);
  const settings = checkEncodeOptions(check.options('options', options, ENCODE_OPTIONS));

  const comparison = runSync(compareStates(source, base.source, settings, ignoreProgress));
  if ('reason' in comparison) return null;
  const delta = allocate(comparison.deltaBytes);
  runSync(writeDelta(comparison, source, base, memorySink(delta), ignoreProgress));
  return { delta, sharedBytes: comparison.sharedBytes };
}

/**
 * Gives back the child that a delta was made from, byte for byte. A parent with another id or other
 * bytes is `ERR_INCOMPATIBLE`, and anything but a whole, undamaged delta is `ERR_CORRUPT`.
 *
 * @example
 * ```ts
 * const state = decodeDelta(readFileSync('chat.delta'), { id: 0, state: readFileSync('system.bin') });
 * console.log(readFileSync('chat.bin').equals(state)); // true
 * ```
 */
export function decodeDelta(
  delta: Uint8Array,
  parent: Parent,
  options?: DecodeOptions,
): Uint8Array {
  const source = memorySource(checkBytes('delta', delta));
  const base = checkParent(parent);
  const { out } = check.options('options', options, ['out']);

  const header = runSync(openDelta(source));
  const reused = out === undefined ? null : checkOut(out, header.stateBytes, [delta, parent.state]);
  runSync(verifyParent(header, base, ignoreProgress));
  const plan = runSync(verifyDelta(header, source, ignoreProgress));
  const state = reused ?? allocate(header.stateBytes);
  runSync(writeState(plan, source, base.source, memorySink(state), ignoreProgress));
  return state;
}

/**
 * Whether these bytes begin as a delta does. The first 8 are enough.
 *
 * @example
 * ```ts
 * console.log(isDelta(readFileSync('chat.delta')), isDelta(readFileSync('chat.bin'))); // true false
 * ```
 */
export function isDelta(bytes: Uint8Array): boolean {
  return runSync(hasDeltaMagic(memorySource(checkBytes('bytes', bytes))));
}

/**
 * The id of the parent that a delta needs. The first 88 bytes are enough. Anything but a delta's
 * undamaged header is `ERR_CORRUPT`.
 *
 * @example
 * ```ts
 * console.log(deltaParentId(readFileSync('chat.delta'))); // 0n
 * ```
 */
export function deltaParentId(delta: Uint8Array): bigint {
  return runSync(readHeader(memorySource(checkBytes('delta', delta)))).parentId;
}

/**
 * Describes a state or a delta, or says why the bytes are neither.
 *
 * @example
 * ```ts
 * const found = inspectState(readFileSync('chat.bin'));
 * if (found.kind === 'state') console.log(found.caches.length); // 1
 * ```
 */
export function inspectState(bytes: Uint8Array, options?: InspectOptions): Inspection {
  const source = memorySource(checkBytes('bytes', bytes));
  const { cellExtBytes } = check.options('options', options, ['cellExtBytes']);
  return runSync(inspect(source, checkCellExtBytes(cellExtBytes)));
}

function checkParent(parent: unknown) {
  const { id, state } = check.options('parent', parent, ['id', 'state']);
  return { id: checkParentId(id), source: memorySource(checkBytes('parent.state', state)) };
}

function checkOut(value: unknown, length: number, inputs: Uint8Array[]): Uint8Array {
  const out = checkBytes('out', value).subarray(0, length);
  if (out.length < length) {
    throw expected('out.length', `at least ${length}`, out.length, 'ERR_OUT_OF_RANGE');
  }
  const overlaps = (input: Uint8Array) =>
    input.buffer === out.buffer &&
    input.byteOffset < out.byteOffset + length &&
    out.byteOffset < input.byteOffset + input.length;
  if (inputs.some(overlaps)) {
    throw new MetalKVError('ERR_INVALID_ARGUMENT', 'out must not overlap the delta or the parent');
  }
  return out;
}
