// The operation behind `discard`. test/native checks the CPU's bits against their definition.

import { MAX_TURNED_PAIRS } from '../../lib/device/driver';
import { Plane } from '../../lib/device/dtype';
import { describeBackends, describeMetal, describeSimulated, simulator } from '../support/devices';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { makeRoll, pick, seeded } from '../support/random';
import { KiB } from '../support/values';
import { awkwardGroups } from './awkward';
import { Rig } from './operations';
import { Pages } from './pages';

const SMALLEST_WORKSPACE = { memoryLimit: 256 * KiB };

const floats = (dtype, heads, dim) => new Plane('keys', dtype, heads, dim);

function ropeOf(pairs, interleaved = false, offset = 0) {
  return { frequencies: range(0, pairs).map((i) => 1e4 ** (-i / pairs)), interleaved, offset };
}

/** Fills pages with random bytes, and gives those. */
function scramble(pages) {
  const roll = makeRoll(1);
  const planes = pages.planes.map(({ tokenBytes }) =>
    Buffer.alloc(pages.count * tokenBytes).map(() => roll(256)),
  );
  pages.upload(planes);
  return planes;
}

/** Moves all tokens from position `by` on down to position 0. */
function shiftDown(pages, by, turn?) {
  const { driver, planes, count } = pages;
  driver.relocate(planes, pages.slice(by, count), pages.slice(0, count - by), turn);
}

function expectShifted(pages, before, by) {
  const expected = before.map((bytes, i) => bytes.copyWithin(0, by * pages.planes[i].tokenBytes));
  expect(Buffer.concat(pages.read()).equals(Buffer.concat(expected))).toBe(true);
}

describeBackends('a relocation', (open) => {
  const planes = [floats('f16', 1, 3), floats('f32', 2, 4), new Plane('keys', 'q4', 1, 32, 32)];

  test.each([0, 1, 5, 70, 150, 300])('shifts tokens down by %i, as bits', (by) => {
    using rig = new Rig(open(SMALLEST_WORKSPACE));
    const pages = new Pages(rig, [...planes, floats('bf16', 1, 1)], 600, { buffers: 30 });
    const before = scramble(pages);
    shiftDown(pages, by);
    expectShifted(pages, before, by);
  });

  test('shifts tokens that are larger than the workspace', () => {
    using rig = new Rig(open(SMALLEST_WORKSPACE));
    const pages = new Pages(rig, [floats('f32', 3, 1024)], 9);
    const before = scramble(pages);
    shiftDown(pages, 1);
    expectShifted(pages, before, 1);
  });

  test('keeps the codes when it turns by nothing', () => {
    using rig = new Rig(open());
    const pages = new Pages(rig, planes, 20);
    const before = scramble(pages);
    shiftDown(pages, 3, { plane: 2, rope: ropeOf(16), by: 0 });
    expectShifted(pages, before, 3);
  });

  test.each([-4096, 3, 2 ** 31 - 1])('turns the fourth plane by %i as float64 does', (by) => {
    const random = seeded(1);
    const values = Float32Array.from({ length: 5 * 2 * 1030 }, () => 2 * random() - 1);
    const rope = ropeOf(MAX_TURNED_PAIRS, false, 4);
    using rig = new Rig(open(SMALLEST_WORKSPACE));
    const pages = new Pages(rig, [...planes, floats('f32', 2, 1030)], 5);
    pages.write(values);
    shiftDown(pages, 1, { plane: 3, rope, by });

    const expected = Array.from(values.subarray(2 * 1030));
    for (let head = 0; head < expected.length; head += 1030) {
      rope.frequencies.forEach((frequency, i) => {
        const [first, second] = [head + 4 + i, head + 4 + i + MAX_TURNED_PAIRS];
        const [a, b, angle] = [expected[first], expected[second], by * frequency];
        expected[first] = a * Math.cos(angle) - b * Math.sin(angle);
        expected[second] = a * Math.sin(angle) + b * Math.cos(angle);
      });
    }
    const actual = new Float32Array(pages.read()[3].buffer);
    expect(Math.max(...expected.map((value, i) => Math.abs(value - actual[i])))).toBeLessThan(3e-7);
  });

  test('is refused, with nothing changed, unless it is a move down', () => {
    using rig = new Rig(open());
    const pages = new Pages(rig, [floats('f16', 1, 1026), floats('f16', 1, 1026)], 24);
    const before = scramble(pages);
    const refuse = (from, to, message, turn?) =>
      expectError(
        () => pages.driver.relocate(pages.planes, from, to, turn),
        'ERR_INVALID_ARGUMENT',
        message,
      );
    const [first, second] = pages.extents;
    const beside = (bytes) => {
      const block = { ...first.page.block, offset: bytes };
      return [{ ...first, page: { ...first.page, block } }];
    };

    refuse(pages.slice(0, 20), pages.slice(1, 21), /same or an earlier token/);
    refuse(beside(2), [first], /same or an earlier token/);
    refuse(beside(8 * 2052), [first], /of their own plane/);
    refuse(pages.slice(8, 24), [first, { ...second, page: first.page }], /overlap each other/);
    refuse(pages.slice(8, 24), [first], /a target for each/);
    refuse([second], [first], /at most 512 pairs/, { plane: 0, rope: ropeOf(513), by: 1 });
    expectShifted(pages, before, 0);
  });
});

describeMetal('relocations on Metal and on the CPU', (open) => {
  const values = awkwardGroups(3000);

  function randomPlane(roll, dtype) {
    const heads = pick(roll, [1, 3, 7]);
    if (!dtype.startsWith('q')) return floats(dtype, heads, pick(roll, [2, 21, 64]));
    const groupSize = pick(roll, [32, 64, 128]);
    const [dim, scaleDtype] = [groupSize * (1 + roll(4)), pick(roll, ['f16', 'bf16', 'f32'])];
    return new Plane('keys', dtype, heads, dim, groupSize, scaleDtype, roll(2) === 0);
  }

  test.each(['f32', 'f16', 'bf16', 'q8', 'q4'])('turn %s to the same bits', (dtype) => {
    const roll = makeRoll(dtype.charCodeAt(1));
    const devices = ['metal', 'cpu'].map((backend) => open({}, backend));
    for (let round = 0; round < 8; round++) {
      const plane = randomPlane(roll, dtype);
      const most = plane.dim >> 1;
      const pairs = pick(roll, [most, 1 + roll(most)]);
      const rope = ropeOf(pairs, round % 2 === 0, roll(plane.dim - 2 * pairs + 1));
      rope.frequencies[roll(pairs)] = pick(roll, [0, 1e-41, 1e-20, 1]);
      const [shift, by] = [pick(roll, [0, 1, 12]), pick(roll, [-1, 9, -100000])];
      const [metal, cpu] = devices.map((device) => {
        using rig = new Rig(device);
        const pages = new Pages(rig, [floats('f16', 1, 3), plane], 24, { buffers: 2 });
        pages.write(values);
        shiftDown(pages, shift, { plane: 1, rope, by });
        return Buffer.concat(pages.read());
      });
      expect(metal.findIndex((byte, i) => byte !== cpu[i])).toBe(-1);
    }
  });
});

describeSimulated('a long relocation', (open) => {
  const planes = [floats('f16', 1, 4), floats('f16', 1, 4)];

  function countsOf(pages, by, turn?) {
    const before = scramble(pages);
    simulator.resetCounters();
    shiftDown(pages, by, turn);
    pages.driver.synchronize();
    const counters = simulator.counters();
    if (!turn) expectShifted(pages, before, by);
    return counters;
  }

  test('shifts 100,000 tokens by one in two dispatches', () => {
    using rig = new Rig(open());
    const pages = new Pages(rig, planes, 100_001, { pageTokens: 512 });
    expect(countsOf(pages, 1).kernels.kv_copy.dispatches).toBe(2);
  });

  test('copies each byte once between disjoint pages in many buffers', () => {
    using rig = new Rig(open());
    const pages = new Pages(rig, planes, 8192, { pageTokens: 32, buffers: 100 });
    const { work, kernels } = countsOf(pages, 4096);
    expect(work.deviceBytesWritten).toBe(4096 * 16);
    expect(kernels.kv_copy.dispatches).toBeLessThan(13);
  });

  test('keeps each command buffer within the budget', () => {
    const budget = 2 ** 17;
    using rig = new Rig(open(), budget);
    const pages = new Pages(rig, planes, 5000, { pageTokens: 128 });
    const { work, peakCommandBuffer } = countsOf(pages, 1, { plane: 0, rope: ropeOf(2), by: -1 });
    // The budget counts eight for each byte that is read, and for each that is written.
    expect(16 * work.deviceBytesWritten).toBeGreaterThan(10 * budget);
    expect(16 * peakCommandBuffer.deviceBytesWritten).toBeLessThanOrEqual(budget);
  });
});
