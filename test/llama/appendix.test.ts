// What newer servers append to a slot's state.

import { inspectState } from 'metal-kv/llama';

import { withBitFlipped } from '../support/bytes';
import { range } from '../support/lists';
import { makeRoll } from '../support/random';
import { fixture, roundTrip } from './helpers';
import { appendixOf, buildState, CELL_BYTES, noise, words } from './synthetic';

const stateOf = (positions, tail = words()) => buildState({ streams: [positions], tail });
const windowAt = (tokens) => stateOf(range(tokens - 8, tokens));
/** As it is taken from memory. All of it changes with each token. */
const recurrentAt = (tokens) =>
  Buffer.concat([words(0xaf143cd8, 0, 1, tokens - 1, 0, 0, 1, 0, 2520, 0), noise(2520, tokens)]);

const slotOf = (tokens, ...appendix: Parameters<typeof appendixOf>) =>
  stateOf(
    range(0, tokens),
    Buffer.concat([recurrentAt(tokens).subarray(8), appendixOf(...appendix)]),
  );

/** The bytes that are shared beyond the 30 cells of the parent. */
const extraShared = (child, parent) => roundTrip(child, parent).sharedBytes - 30 * CELL_BYTES;

test('inspect tells checkpoints and the draft from recurrent state', () => {
  const draft = stateOf(range(0, 30));
  const slot = slotOf(
    30,
    [
      [10, recurrentAt(10)],
      [20, windowAt(20)],
    ],
    draft,
  );
  expect(inspectState(slot)).toMatchObject({
    kvBytes: 30 * CELL_BYTES,
    tailBytes: 2552,
    appendix: {
      checkpoints: [
        { tokens: 10, byteLength: 40 + 2560 },
        { tokens: 20, byteLength: 40 + windowAt(20).length },
      ],
      draftBytes: 24 + draft.length,
    },
  });
  expect(inspectState(slotOf(30, [], draft)).appendix.checkpoints).toEqual([]);
});

test.each([
  // 50 cells of 72 bytes, the recurrent state at 46 tokens, and the draft's 50 cells of 512.
  ['lfm2', 50 * 72 + 1024 + 50 * 512, true],
  // The same cells, 12 that both windows hold, and the window at 46 tokens.
  ['gemma3', 50 * 72 + 12 * 360 + 32 * 360, false],
])("llama-server's own slots of %s share their appendix", (name, sharedBytes, hasDraft) => {
  const [parent, child] = ['parent', 'child'].map((role) => fixture(`slot-${name}-${role}.bin`));
  const { checkpoints, draftBytes } = inspectState(child).appendix;
  expect(checkpoints.map(({ tokens }) => tokens)).toEqual([46, 50, 66]);
  expect(draftBytes > 0).toBe(hasDraft);
  expect(roundTrip(child, parent).sharedBytes).toBe(sharedBytes);
});

test('an appendix is found across the chunks in which the tail is searched', () => {
  for (const before of [2 ** 21 - 9, 2 ** 21 - 4, 2 ** 21]) {
    const tail = Buffer.concat([Buffer.alloc(before), appendixOf([[8, windowAt(8)]])]);
    expect(inspectState(stateOf([0], tail)).tailBytes).toBe(before);
  }
});

test.each([
  ['recurrent state', recurrentAt, 2560],
  ['a window', windowAt, 8 * CELL_BYTES],
])('checkpoints of %s are shared with those at the same token', (_, stateAt, bytes) => {
  const at = (...lengths) => lengths.map((tokens) => [tokens, stateAt(tokens), stateAt(tokens)]);
  expect(extraShared(slotOf(50, at(20, 25, 40)), slotOf(30, at(10, 20, 25)))).toBe(4 * bytes);
  // Each of the parent's bytes may serve only once.
  expect(extraShared(slotOf(50, at(20, 20)), slotOf(30, at(20)))).toBe(2 * bytes);
});

test('rows in a checkpoint or a draft are matched by position', () => {
  const child = slotOf(50, [[20, stateOf(range(12, 20).reverse())]], stateOf(range(0, 50)));
  const parent = slotOf(30, [[20, windowAt(20)]], stateOf(range(0, 30)));
  expect(extraShared(child, parent)).toBe((8 + 30) * CELL_BYTES);
});

test('an appendix that is cut short or claims too much is only a tail', () => {
  const slot = slotOf(30, [[20, windowAt(20)]]);
  const count = slot.indexOf('SCKP') + 8;
  const claims = [count, count + 20, count + 24].map((at) =>
    Buffer.from(slot).fill(255, at, at + 4),
  );
  for (const damaged of [slot.subarray(0, -1), ...claims]) {
    expect(inspectState(damaged)).not.toHaveProperty('appendix');
    expect(extraShared(damaged, slot)).toBe(0);
  }
});

test('a slot with any damage in its appendix still comes back whole', () => {
  const slot = slotOf(
    1,
    [
      [8, stateOf([7])],
      [9, recurrentAt(9).subarray(0, 300)],
    ],
    stateOf([0]),
  );
  const [roll, start] = [makeRoll(1), slot.indexOf('SCKP')];
  for (let run = 0; run < 200; run++) {
    const damaged = withBitFlipped(slot, start + roll(slot.length - start), roll(8));
    expect([roundTrip(damaged, slot), roundTrip(slot, damaged)]).not.toContain(null);
  }
});
