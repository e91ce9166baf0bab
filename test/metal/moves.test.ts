// The kernels that store, fetch and copy must give the very bytes that the CPU backend gives.

import { HiddenCache, KVCache } from 'metal-kv';
import { describeMetal, describeSimulated } from '../support/devices';
import { KiB, take } from '../support/values';
import { awkwardGroups } from './awkward';
import { appendFromDevice, filledCache, useStandardGpu } from './harness';

const FLOATS = ['f32', 'f16', 'bf16'];

/** Every 16-bit pattern; or as f32, each top half with low bits around the ties of f16 and bf16. */
function patterns(dtype) {
  if (dtype !== 'f32') return Uint16Array.from({ length: 65536 }, (_, bits) => bits);
  const lows = [0, 0xfff, 0x1000, 0x1001, 0x3000, 0x8000, 0x8001];
  const bits = Uint32Array.from(
    { length: 65536 * lows.length },
    (_, i) => (i << 16) | lows[i >>> 16],
  );
  return new Float32Array(bits.buffer);
}

function bytesOf(tensor) {
  using owned = tensor;
  const raw = new (owned.dtype === 'f32' ? Float32Array : Uint16Array)(owned.size);
  return Buffer.from(owned.readInto(raw).buffer);
}

function fetchedBytes(cache, options = {}) {
  const { keys, values } = cache.fetch(options);
  return Buffer.concat([bytesOf(keys), bytesOf(values)]);
}

describeMetal('moves on Metal and on the CPU', (open) => {
  function expectSameOnBoth(run, options = {}) {
    const [metal, cpu] = ['metal', 'cpu'].map((backend) => run(open(options, backend)));
    expect(metal.length).toBe(cpu.length);
    expect(metal.findIndex((byte, i) => byte !== cpu[i])).toBe(-1);
  }

  const pairs = FLOATS.flatMap((from) => FLOATS.map((to) => [from, to]));
  test.each(pairs)('convert %s to %s alike', (from, dtype) => {
    const data = patterns(from);
    expectSameOnBoth((device) => {
      using cache = new HiddenCache(device, { width: 4096, dtype });
      appendFromDevice(device, cache, [
        { data, shape: [1, data.length / 4096, 4096], dtype: from },
      ]);
      return bytesOf(cache.fetch().hidden);
    });
  });

  const formats = FLOATS.flatMap((scaleDtype) => [32, 128].map((size) => [scaleDtype, size]));
  test.each(formats)('quantize alike with %s scales for %i values', (scaleDtype, groupSize) => {
    const [maxTokens, kvHeads, headDim] = [200, 3, 128];
    const data = awkwardGroups((maxTokens * kvHeads * headDim) / 32);
    const options = { kvHeads, headDim, dtype: 'q8', valueDtype: 'q4', scaleDtype, groupSize };
    expectSameOnBoth((device) => {
      using cache = new KVCache(device, { ...options, contiguous: true, maxTokens });
      appendFromDevice(device, cache, Array(2).fill({ data, shape: [1, maxTokens, 3, headDim] }));
      const stored = cache.locate(0).buffer.readInto(new Uint8Array(cache.byteLength));
      return Buffer.concat([stored, fetchedBytes(cache)]);
    });
  });

  test.each(['BTHD', 'BHTD'])('pad rows alike in %s, over more buffers than slots', (layout) => {
    const lengths = Array.from({ length: 60 }, (_, row) => row % 9);
    const options = { kvHeads: 3, headDim: 5, valueDim: 2, contiguous: true, maxTokens: 12 };
    expectSameOnBoth((device) => {
      using cache = filledCache(device, options, lengths);
      const data = Float32Array.from({ length: 60 * 2 * 3 * 5 }, (_, i) => i);
      appendFromDevice(device, cache, [
        { data, shape: [60, 2, 3, 5] },
        { data: data.subarray(0, 720), shape: [60, 2, 3, 2] },
      ]);
      using copy = cache.fork();
      return fetchedBytes(copy, { layout });
    });
  });

  test('fetch more pages alike than one table holds', () => {
    const fetchAll = (device) => {
      using cache = filledCache(device, { kvHeads: 1, headDim: 3 }, [400, 90]);
      return fetchedBytes(cache);
    };
    expectSameOnBoth(fetchAll, { pageTokens: 1, memoryLimit: 256 * KiB });
  });

  test('copy a large row alike', () => {
    const options = { kvHeads: 1, headDim: 129, contiguous: true, maxTokens: 701 };
    expectSameOnBoth((device) => {
      using cache = filledCache(device, options, [699]);
      using copy = cache.fork();
      return fetchedBytes(copy);
    });
  });
});

// The simulator backs only the memory that is touched, which a Mac with little of it might not.
describeSimulated('kernels', (open) => {
  test('reach values that lie past 4 GiB', () => {
    useStandardGpu();
    const options = { kvHeads: 1, headDim: 4096, valueDim: 4, dtype: 'f32', contiguous: true };
    const device = open({ memoryLimit: 5 * 2 ** 30 });
    using cache = new KVCache(device, { ...options, maxTokens: 2 ** 18 + 1 });
    const keys = { data: new Float32Array(4096).fill(1), shape: [1, 1, 1, 4096] };
    appendFromDevice(device, cache, [
      keys,
      { data: Float32Array.of(5, 6, 7, 8), shape: [1, 1, 1, 4] },
    ]);
    const { buffer, valueOffset } = cache.locate(0);
    expect(valueOffset).toBeGreaterThan(2 ** 32);
    expect([...buffer.readInto(new Float32Array(4), valueOffset)]).toEqual([5, 6, 7, 8]);
    expect(take(cache.attend(keys))).toEqual([5, 6, 7, 8]);
  });
});
