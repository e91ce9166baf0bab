// The reader and the writer of states, which conversions and the engine's adapter stand on.

import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { open } from 'node:fs/promises';

import { inspectState } from 'metal-kv/llama';

import { StateReader } from '../../lib/formats/llama/state-reader';
import { writeStateFile } from '../../lib/formats/llama/state-writer';
import { withInputFile } from '../../lib/util/io/file';
import { expectSameBytes } from '../support/bytes';
import { expectRejection } from '../support/errors';
import { fixturePath } from '../support/fixtures';
import { range } from '../support/lists';
import { useScratchDirectory } from '../support/scratch';
import { fixture } from './helpers';
import { buildState, noise, words } from './synthetic';

const scratch = useScratchDirectory();
const fileState = (spec) => buildState({ header: 'file', tail: new Uint8Array(), ...spec });

function reading(bytes, use: (reader: StateReader) => Promise<unknown> = async () => {}) {
  writeFileSync(scratch('in'), bytes);
  return withInputFile(scratch('in'), async (file) => use(await StateReader.open(file, 'it')));
}

/** Reads a state and writes it again, up to position `end`. */
async function rewrite(bytes, end = Infinity) {
  await reading(bytes, async (reader) => {
    const tail = new Uint8Array(reader.tailBytes);
    await reader.readTail(tail);
    await using file = await open(scratch('out'), 'w');
    await writeStateFile(file, reader.layout, {
      tokens: (await reader.readTokens()).subarray(0, end),
      ranges: reader.ranges.map((held) => ({ ...held, end: Math.min(held.end, end) })),
      readRows: (rows, target) => reader.readRows(rows, target),
      tail,
    });
  });
  return readFileSync(scratch('out'));
}

const inOrder = readdirSync(fixturePath('llama')).filter((name) =>
  /^[bv][\d.]+-(fa|nofa|d64|mrope)-.*-child\.bin$/.test(name),
);

test.each(inOrder)('%s is written again as llama.cpp wrote it', async (name) => {
  expectSameBytes(await rewrite(fixture(name)), fixture(name));
});

describe.each([false, true])('transposed: %s', (transposed) => {
  test.each([
    ['a few cells', 50, 7, { layerExtBytes: 8 }],
    ['more than a parcel', 40_000, 1, { layers: 1, keyBytes: 128, valueBytes: 128 }],
  ])('%s, in any order, come out by position and can be cut', async (_, cells, stride, shape) => {
    const state = (positions) => fileState({ ...shape, transposed, streams: [positions] });
    const shuffled = state(range(0, cells).map((cell) => (cell * stride + 3) % cells));
    expectSameBytes(await rewrite(shuffled), state(range(0, cells)));
    expectSameBytes(await rewrite(shuffled, 17), state(range(0, 17)));
  });
});

test('a sequence is found in any stream, and written to the first', async () => {
  const written = await rewrite(fileState({ streams: [[], range(0, 9), []] }));
  expectSameBytes(written, fileState({ streams: [range(0, 9), [], []] }));
});

test.each([1, 30])('recurrent state after %i tokens is all in the tail', async (cells) => {
  const tail = Buffer.concat([words(1, cells - 1, 0, 0, 1, 0, 256, 0), noise(256)]);
  const state = fileState({ streams: [range(0, cells)], tail });
  expect(inspectState(state).tailBytes).toBe(tail.length);
  expectSameBytes(await rewrite(state), state);
});

test("a newer server's packed tokens are unpacked, unless there are images among them", async () => {
  const caches = buildState({ header: 'none', streams: [[0, 1]] });
  const tokensOf = (images) =>
    reading(Buffer.concat([words(0x67677371, 4, 6, -1, 1, 2, 70, 80, images), caches]), (reader) =>
      reader.readTokens(),
    );
  expect(await tokensOf(0)).toEqual(Int32Array.of(70, 80));
  await expectRejection(tokensOf(1), 'ERR_UNSUPPORTED', /not a plain list of tokens/);
});

test.each([
  ['no cells', [[]], /holds no tokens/],
  ['two sequences', [[0], [0]], /more than one sequence/],
  ['a repeated position', [[0, 1, 1]], /repeats or skips/],
  ['a gap', [[0, 2]], /repeats or skips/],
])('a state with %s is refused', async (_, streams, message) => {
  await expectRejection(reading(fileState({ streams })), 'ERR_UNSUPPORTED', message);
});

test.each([1, 5])('version %i is refused', async (version) => {
  const state = fileState({ streams: [[0]] });
  state.writeUInt32LE(version, 4);
  await expectRejection(reading(state), 'ERR_UNSUPPORTED', /reads versions 2 to 4/);
});
