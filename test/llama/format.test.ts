// Holds the codec to the specification in docs/formats.md, with deltas that are assembled by hand.

import { createCipheriv } from 'node:crypto';

import * as fc from 'fast-check';
import { decodeDelta, encodeDelta } from 'metal-kv/llama';

import { expectSameBytes } from '../support/bytes';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { propertyRuns } from '../support/property';
import { fixture } from './helpers';
import { buildState, words } from './synthetic';

const [LITERAL, COPY, CELLS, PLANE] = [0, 1, 2, 3];
const parent = { id: 5, state: Buffer.from('abcdefghijklmnopqrstuvwxyz') };

function checksum(bytes) {
  const gmac = createCipheriv('aes-128-gcm', Buffer.alloc(16), Buffer.alloc(12));
  gmac.setAAD(bytes).final();
  return gmac.getAuthTag();
}

const sealed = (...parts) => Buffer.concat([...parts, checksum(Buffer.concat(parts))]);
const leb128 = (n) => (n < 128 ? [n] : [128 + (n % 128), ...leb128(Math.floor(n / 128))]);

function assemble({ plan, literals = '', stateBytes, version = 1 }) {
  const planBytes = Buffer.from(plan.flat().flatMap(leb128));
  const sizes = [literals.length, stateBytes, 0, parent.id, parent.state.length];
  const header = sealed(
    Buffer.from('MKVDELTA'),
    words(version, planBytes.length),
    Buffer.from(BigUint64Array.from(sizes, BigInt).buffer),
    checksum(parent.state),
  );
  return sealed(header, planBytes, Buffer.from(literals));
}

const example = {
  plan: [
    [LITERAL, 1],
    [COPY, 23, 3],
    [CELLS, 4, 3, 2, 0, 2, 1, 1, 0, 2],
    [PLANE, 1, 2, 2],
  ],
  literals: '<1234',
  stateBytes: 20,
};

test("the specification's example decodes as it says", () => {
  expect(Buffer.from(decodeDelta(assemble(example), parent)).toString()).toBe(
    '<xyzfg12bcdelm34hijk',
  );
});

test('version 1 is still read and written exactly', () => {
  const shape = { header: 'file', layers: 2, transposed: true, cellExtBytes: 8 };
  const base = { id: 0x0123456789abcdefn, state: buildState({ ...shape, streams: [range(0, 8)] }) };
  const streams = [[0, 1, 2, 8, 6, 7, 3, 4, 5, 9]];
  const child = buildState({ ...shape, streams, changed: (position) => position === 4 });
  const golden = fixture('version-1.delta');
  expectSameBytes(decodeDelta(golden, base), child);
  expectSameBytes(encodeDelta(child, base, { minSavedBytes: 0 }).delta, golden);
});

test('a later version is unsupported, not damaged', () => {
  expectError(
    () => decodeDelta(assemble({ ...example, version: 2 }), parent),
    'ERR_UNSUPPORTED',
    /version 2/,
  );
});

test.each([
  ['a huge state', 2 ** 40, [COPY, 0, 26]],
  ['a huge literal', 2 ** 40, [LITERAL, 2 ** 40]],
  ['a copy past the parent', 2, [COPY, 25, 2]],
  ['the parent twice', 52, [COPY, 0, 26, COPY, 0, 26]],
  ['a cell twice', 2, [CELLS, 2, 1, 2, 0, 0, 1, 0, 0, 1, PLANE, 0, 1, 1]],
  ['a run past the line', 1, [CELLS, 1, 2, 1, 0, 0, 2, PLANE, 0, 1, 1]],
  ["a run past the parent's line", 2, [CELLS, 2, 2, 1, 0, 1, 2, PLANE, 0, 1, 1]],
  ['endless runs', 1, [CELLS, 1, 1, 2 ** 50, 0, 0, 1]],
  ['endless empty lines', 0, [CELLS, 1, 1, 1, 0, 0, 1, PLANE, 0, 2 ** 50, 0]],
  ['a plane without cells', 1, [PLANE, 0, 1, 1]],
  ['an unknown instruction', 1, [4, 1]],
  ['half an instruction', 1, [COPY, 0]],
  ['a number past 2^53', 1, [COPY, 2 ** 60, 1]],
])('a plan that asks for %s is refused, though its checksums hold', (_, stateBytes, plan) => {
  expectError(() => decodeDelta(assemble({ plan, stateBytes }), parent), 'ERR_CORRUPT', /its plan/);
});

test('a mutated plan with valid checksums is refused, or fills the state from its inputs', () => {
  const numbers = example.plan.flat();
  const edit = fc.tuple(fc.nat(numbers.length - 1), fc.oneof(fc.nat(30), fc.maxSafeNat()));
  const edits = fc.array(edit, { minLength: 1, maxLength: 3 });
  const property = fc.property(edits, (changes) => {
    const plan = changes.reduce((edited, [at, value]) => edited.with(at, value), numbers);
    let state;
    try {
      state = decodeDelta(assemble({ ...example, plan }), parent);
    } catch (error) {
      expect(error).toMatchObject({ name: 'MetalKVError', code: 'ERR_CORRUPT' });
      return;
    }
    expect(Buffer.from(state).toString()).toMatch(/^[a-z<1-4]{20}$/);
  });
  fc.assert(property, propertyRuns(2000));
});
