// Checks the `rope` options of `attend` and `discard`.

import { MAX_TURNED_PAIRS } from '../device/driver';
import type { Plane } from '../device/dtype';
import type { Rotary } from '../device/packet';
import type { LayerSpec } from '../sequence/spec';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';

/** A private copy of a `Rope` whose pairs lie within a head of `plane`. */
export function checkRope(name: string, given: unknown, { dim }: Plane): Rotary {
  const rope = check.options(name, given, ['frequencies', 'interleaved', 'offset']);
  const frequencies = check.list(`${name}.frequencies`, rope.frequencies, check.finite);
  const offset = check.integer(`${name}.offset`, rope.offset ?? 0);
  if (frequencies.length === 0 || offset + 2 * frequencies.length > dim) {
    const what = `at least one pair, and no more than fit a head of ${dim} from offset ${offset},`;
    throw expected(`${name}.frequencies`, what, frequencies.length, 'ERR_SHAPE_MISMATCH');
  }
  const interleaved = check.boolean(`${name}.interleaved`, rope.interleaved ?? false);
  return { frequencies, interleaved, offset };
}

/** How to turn a layer's keys when they move, if at all. Throws if they cannot move. */
export function checkShift(name: string, given: unknown, spec: LayerSpec): Rotary | undefined {
  const { retention, planes, ropePlane } = spec;
  if (retention.kind === 'state') {
    const message = 'Cannot discard tokens from recurrent state, which sums them all; prefill anew';
    throw new MetalKVError('ERR_UNSUPPORTED', message);
  }
  if (given === null) return undefined;
  if (given === undefined) throw expected(name, 'a Rope, or null for keys without RoPE', given);
  if (ropePlane === undefined) throw expected(name, 'null, as this cache has no keys,', given);
  if (planes.some((plane) => plane.name === 'dsa')) {
    const message = 'Cannot turn index keys, whose positions each model encodes its own way';
    throw new MetalKVError('ERR_UNSUPPORTED', `${message}; prefill anew`);
  }
  const rope = checkRope(name, given, planes[ropePlane]);
  const pairs = rope.frequencies.length;
  if (pairs <= MAX_TURNED_PAIRS) return rope;
  throw expected(
    `${name}.frequencies`,
    `at most ${MAX_TURNED_PAIRS} pairs`,
    pairs,
    'ERR_OUT_OF_RANGE',
  );
}
