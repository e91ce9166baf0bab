import assert from 'node:assert/strict';
import { test } from 'node:test';
import { lookUpDraft, sample } from '../../examples/server/sampling.ts';

test('tokens are drawn in proportion to the softmax, the unlikely ones too', () => {
  // At a temperature of 2, the first token weighs 100, and each of the other 100 weighs 1.
  const logits = Float32Array.from({ length: 101 }, (_, i) => (i === 0 ? 2 * Math.log(100) : 0));
  const counts = new Array(101).fill(0);
  for (let draw = 0; draw < 200; draw++) counts[sample(logits, 2, () => (draw + 0.5) / 200)]++;
  assert.deepEqual(counts, [100, ...new Array(100).fill(1)]);
});

test('at a temperature of 0, or nearly, the best token wins', () => {
  for (const temperature of [0, 1e-300]) {
    assert.equal(sample(Float32Array.of(1, -Infinity, 900, 3), temperature), 2);
  }
});

test('a draft is what followed the same ending the last time', () => {
  const tokens = [1, 2, 3, 4, 1, 2, 3, 5, 6, 1, 2, 3];
  assert.deepEqual(lookUpDraft(tokens, 2), [5, 6]);
  assert.deepEqual(lookUpDraft(tokens, 0), []);
  assert.deepEqual(lookUpDraft([...tokens, 7], 2), []);
  assert.deepEqual(lookUpDraft([1, 1], 2), []);
});
