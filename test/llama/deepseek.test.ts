// States of DeepSeek-V4. The recorded model has heads of 32, index keys of 64, and a window of 16.
// One layer keeps a compressed row and an index key for every 4 tokens, and one a row for every 128.

import { inspectState } from 'metal-kv/llama';

import { StateReader } from '../../lib/formats/llama/state-reader';
import { withInputFile } from '../../lib/util/io/file';
import { expectRejection } from '../support/errors';
import { fixturePath } from '../support/fixtures';
import { fixture, roundTrip } from './helpers';

const [parent, child] = ['parent', 'child'].map((role) => fixture(`deepseek4-${role}.bin`));
const [ROW_BYTES, INDEX_BYTES] = [64, 128];

const outline = (state) =>
  inspectState(state).caches.map(({ compressed = false, streams: [{ cells, keys, values }] }) => [
    compressed,
    cells,
    [...keys, ...values].map(({ rowBytes }) => rowBytes),
  ]);

test('inspect finds the window and the three compressed caches of 140 tokens', () => {
  expect(outline(child)).toEqual([
    [false, 140, []],
    [false, 16, [ROW_BYTES, ROW_BYTES]],
    [true, 35, [ROW_BYTES]],
    [true, 1, [ROW_BYTES]],
    [true, 35, [INDEX_BYTES]],
  ]);
});

test('140 tokens share with their first 132 half a window, and every compressed row', () => {
  const sharedBytes = 8 * 2 * ROW_BYTES + 33 * (ROW_BYTES + INDEX_BYTES) + ROW_BYTES;
  expect(roundTrip(child, parent).sharedBytes).toBe(sharedBytes);
  expect(roundTrip(parent, child).sharedBytes).toBe(sharedBytes);
});

test('a compressed cache that is cut short is only a tail', () => {
  const cut = child.subarray(0, child.length - inspectState(child).tailBytes - 1);
  expect(outline(cut)).toEqual(outline(child).slice(0, 4));
  expect(roundTrip(cut, parent)).not.toBeNull();
});

test('its rows cannot be read by position', async () => {
  const path = fixturePath('llama/deepseek4-child.bin');
  const opening = withInputFile(path, (file) => StateReader.open(file, 'it'));
  await expectRejection(opening, 'ERR_UNSUPPORTED', /DeepSeek-V4/);
});
