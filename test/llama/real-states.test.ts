import { inspectState } from 'metal-kv/llama';

import { fixture, roundTrip } from './helpers';

const { pairs, files } = JSON.parse(fixture('expected.json').toString());

test.each(pairs)('$child shares every equal row with its parent', (pair) => {
  const child = fixture(pair.child);
  const { delta, sharedBytes } = roundTrip(child, fixture(pair.parent));
  expect(sharedBytes).toBe(pair.sharedBytes);
  expect(delta.length).toBeLessThan(child.length - sharedBytes);
});

test.each(pairs)('$parent is also a delta against its child', (pair) => {
  expect(roundTrip(fixture(pair.parent), fixture(pair.child)).sharedBytes).toBe(pair.sharedBytes);
});

test.each(Object.keys(files))('%s is understood to its last byte', (name) => {
  const { header, cellExtBytes, caches } = files[name];
  expect(inspectState(fixture(name))).toMatchObject({ header, cellExtBytes, caches, tailBytes: 0 });
});

test.each([
  ['another slot of a server', 'b9222-2streams-f16-parent', 'b9222-fa-f16-child', 153_600],
  ['another header', 'v0.4.0-fa-f16-parent', 'v0.4.0-getdata-fa-f16-child', 153_600],
  ['the other V layout', 'b9222-fa-f16-parent', 'b9222-nofa-f16-parent', 25_856],
  ['another build', 'b9222-fa-f16-parent', 'v0.4.0-fa-f16-parent', undefined],
  ['another row type', 'v0.4.0-fa-f16-parent', 'v0.4.0-fa-q8_0-parent', undefined],
])('a parent from %s gives only rows that are equal', (_, parent, child, sharedBytes) => {
  const encoded = roundTrip(fixture(`${child}.bin`), fixture(`${parent}.bin`));
  expect(encoded?.sharedBytes).toBe(sharedBytes);
});
