import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describeSeeded, expectCaught, range, run, simulator, wordsOf } from './seeded/addon';
import { loadsWithin } from './simulator';

describeSeeded('the simulated Metal', () => {
  test.each([
    ['store_past_end', /:\d+: a store of 4 bytes at offset 4096 of words is out of bounds/],
    ['load_before_start', /a load of 4 bytes at offset -\d+ of words is out of bounds/],
    ['misaligned_vector', /a load of 16 bytes at offset 12 of words is not aligned to 16/],
    ['past_threadgroup_array', /offset 256 of a threadgroup variable is out of bounds/],
    ['past_thread_array', /an array index is out of bounds/],
    ['uninitialized_threadgroup', /reads uninitialized memory/],
    ['missing_barrier', /a load .* races with a store by thread/],
    ['wrong_barrier_flags', /a load .* races with a store by thread/],
    ['beyond_simdgroup_barrier', /a store .* races with a load by thread/],
    ['across_threadgroups', /races with a load by thread \d+ of another threadgroup/],
    ['plain_counter', /races with a store/],
    ['return_before_barrier', /divergent threadgroup barrier: thread 5 has returned/],
    ['two_barriers', /divergent threadgroup barrier: thread 32 is at/],
    ['divergent_simd_sum', /divergent SIMD-group function/],
    ['shuffle_from_inactive', /reads lane 16, which is not active/],
    ['uneven_shuffle', /a shuffle's operand is 2 here, and 1 in thread/],
    ['divide_by_zero', /divided by zero/],
    ['wide_shift', /a shift is negative or as wide as its type/],
    ['signed_overflow', /a signed integer overflows/],
    ['float_out_of_range', /a float does not fit/],
  ])('fails the command buffer of the kernel %s', (name, violation) => {
    for (const { error } of expectCaught(name, violation)) expect(error).toMatch(violation);
  });

  test('names the kernel, the line and the thread of a violation', () => {
    const source = readFileSync(join(__dirname, 'seeded/kernels.metal'), 'utf8').split('\n');
    const line = source.findIndex((text) => text.includes('store_past_end')) + 1;
    run('store_past_end', true);
    expect(simulator.violations()).toEqual([
      expect.stringMatching(`^store_past_end: \\S+:${line}: .*thread 0 of threadgroup 0,0,0`),
    ]);
  });

  test.each([
    ['fast math', /fast math is on/],
    ['no language version', /language version is not set/],
    ['another source', /no addon was built with this shader source/],
    ['unspecialized function', /uses function constants, and was made without them/],
    ['missing function constant', /kBase has no value/],
    ['mistyped function constant', /kBase is unsigned int, not int/],
    ['large threadgroup arrays', /declares 32784 bytes of threadgroup memory/],
    ['large threadgroup total', /32784 bytes of threadgroup memory are over 32 KB/],
    ['no threadgroup length', /board has no threadgroup memory/],
    ['odd threadgroup length', /260 bytes is not a multiple of 16/],
    ['missing binding', /words has no buffer at index 0/],
    ['aliased arguments', /words is writable, and shares its buffer with second/],
    ['offset of no buffer', /an offset for no buffer at index 2/],
    ['misaligned binding', /words is at offset 2, which is not a multiple of 4/],
    ['misaligned constant binding', /faulty is at offset 2064, which is not a multiple of 32/],
    ['binding past the end', /offset 4096 are beyond the buffer/],
    ['short binding', /faulty needs 4 bytes, and has 3/],
    ['long setBytes', /setBytes takes 1 to 4096 bytes, not 4097/],
    ['writable setBytes', /words is writable, and was bound with setBytes/],
    ['slot 31', /index 31 is beyond/],
    ['too many threads', /over the pipeline's limit of 1024/],
    ['empty grid', /the grid or the threadgroup is empty/],
    ['empty buffer', /a buffer of 0 bytes/],
    ['misaligned blit', /at offset 2: both must be multiples of 4/],
    ['odd blit size', /a blit of 6 bytes/],
    ['overlapping blit', /source and destination overlap/],
    ['blit past the end', /beyond the destination/],
    ['dependent blits', /depends on another of the same encoder/],
    ['two encoders', /while another encoder is open/],
    ['ended encoder', /used after endEncoding/],
    ['dropped encoder', /released without endEncoding/],
    ['commit while encoding', /commit while an encoder is open/],
    ['second commit', /commit after the command buffer was committed/],
    ['wait before commit', /waitUntilCompleted before commit/],
    ['late handler', /addCompletedHandler after/],
    ['full queue', /64 uncommitted command buffers/],
    ['no pool', /autoreleased with no pool/],
  ])('refuses a host with this fault: %s', (name, violation) => {
    expectCaught(name, violation);
  });

  test('lets a buffer be bound where it is already', () => {
    expect(wordsOf('rebound buffer', 3)).toEqual([0, 2, 3]);
  });

  test('counts a leaked object', () => {
    const before = simulator.live().objects;
    run('leak', false);
    expect(simulator.live().objects).toBe(before);
    run('leak', true);
    expect(simulator.live().objects).toBe(before + 1);
  });

  test('runs nothing until somebody waits', () => {
    expect(wordsOf('missing wait', 3)).toEqual([1, 2, 3]);
    expect(wordsOf('missing wait', 3, true)).toEqual([0, 1, 2]);
  });

  test('runs work by itself when it is eager', () => {
    simulator.configure({ eager: true });
    expect(wordsOf('polling', 3)).toEqual([1, 2, 3]);
  });

  test('completes in order, and early only to keep a queue at 64', () => {
    expect(wordsOf('handlers', 101)).toEqual([...range(100, (i) => 1000 + i), 101 - 64]);
  });

  test('fills a buffer of 5 GiB with NaNs', () => {
    expect(wordsOf('huge buffer', 2)).toEqual([0x01010101, 0x7fff7fff]);
  });

  test('specializes templates and function constants', () => {
    expect(wordsOf('function constants', 1)).toEqual([42]);
    expect(wordsOf('function constants', 1, true)).toEqual([421]);
  });

  test('flushes f32 subnormals, but not f16 ones or those of the host', () => {
    const { words } = run('subnormals');
    expect(Array.from(words!.subarray(0, 128))).toEqual(range(128, () => 0));
    expect(Array.from(new Float32Array(words!.buffer, 2048, 128))).toEqual(range(128, (i) => i));
    expect(new Float32Array(Uint32Array.of(3).buffer)[0]).toBeGreaterThan(0);
  });

  test.each([8, 32, 64] as const)('computes across SIMD groups of %d', (width) => {
    simulator.configure({ simdWidth: width });
    const sum = (from: number, to: number) => ((from + to - 1) * (to - from)) / 2;
    const expected = range(128, (id) => id).flatMap((id) => {
      const first = id - (id % width);
      const last = first + width - 1;
      return [
        sum(first, last + 1),
        last,
        Math.abs(sum(first, id)),
        sum(first, id + 1),
        first + 3,
        Math.min(id + 1, last),
        id - 2 < first ? id : id - 2,
        Number(first <= 40 && last >= 40),
      ];
    });
    expect(wordsOf('across_lanes', 1024)).toEqual(expected);
  });

  test('scatters the lanes of a SIMD group', () => {
    simulator.configure({ scatteredLanes: true });
    const nextLaneOf = (id: number) => wordsOf('across_lanes', 128)[8 * id + 5];
    expect([2, 3, 11, 7].map(nextLaneOf)).toEqual([3, 8, 4, 12]);
  });

  test('computes with vectors', () => {
    expect(wordsOf('vector_functions', 24).slice(4)).toEqual(
      [
        [0, 1, 10, 0],
        [0, 1, 9, 9],
        [1, 2, 3, 4],
        [30, 2, 2, 4],
        [102, 102, 101, 101],
      ].flat(),
    );
  });

  test('counts what is encoded', () => {
    run('increment');
    run('odd blit size');
    expect(simulator.counters()).toMatchObject({
      commandBuffers: 2,
      commits: 2,
      waits: 2,
      dispatches: 1,
      blits: 1,
      libraries: 1,
      pipelines: 1,
      buffersAllocated: 2,
      kernels: { increment: { dispatches: 1, threadgroups: 2, simdgroups: 4 } },
    });
  });

  test('counts the work of a kernel, of its threadgroups and of command buffers', () => {
    const perThreadgroup = {
      multiplyAdds: 64 * 5 * 3,
      matrixMultiplyAdds: 0,
      wideOperations: 0,
      deviceBytesRead: 64 * 4,
      deviceBytesWritten: 64 * 4,
      threadgroupBytesRead: 64 * 16 * 3,
      threadgroupBytesWritten: 64 * 16,
      barriers: 1,
      simdBarriers: 2,
      simdFunctions: 2 * 3,
    };
    const times = (factor: number) =>
      Object.fromEntries(Object.entries(perThreadgroup).map(([key, n]) => [key, n * factor]));
    run('counted');
    run('counted');
    const { kernels, work, peakCommandBuffer } = simulator.counters();
    expect(kernels.counted).toMatchObject({
      threadgroupMemory: 1024,
      peakThreadgroup: perThreadgroup,
      work: times(4),
    });
    expect([work, peakCommandBuffer]).toEqual([times(4), times(2)]);
  });

  test("counts the source's 64-bit arithmetic, and not the host compiler's", () => {
    run('wide_offsets', false);
    expect(simulator.counters().work.wideOperations).toBe(0);
    run('wide_offsets', true);
    // In each of four turns: a product, a sum and an offset.
    expect(simulator.counters().work.wideOperations).toBe(128 * 4 * 3);
  });

  test('counts waits with no commit between them as one round trip', () => {
    run('three waits', false);
    expect(simulator.counters()).toMatchObject({ waits: 3, roundTrips: 1 });
    simulator.resetCounters();
    run('three waits', true);
    expect(simulator.counters()).toMatchObject({ waits: 3, roundTrips: 3 });
  });

  test('tells which pipelines were built, and on which thread', () => {
    simulator.configure({ pipelineMs: 30 });
    const start = performance.now();
    run('function constants');
    run('pipeline on a thread');
    expect(performance.now() - start).toBeGreaterThanOrEqual(60);
    expect(simulator.counters().built).toEqual([
      { label: 'specialized_f32 kBase=21', onJsThread: true },
      { label: 'increment', onJsThread: false },
    ]);
  });

  test('fails or spoils only the pipelines that a pattern chooses', () => {
    simulator.configure({ pipelineError: 'no registers', failingKernel: 'kHasExtra=1' });
    expect(run('function constants', true).error).toBe('no registers');
    expect(wordsOf('function constants', 1)).toEqual([42]);
    simulator.configure({ pipelineError: '', wrongKernel: '_f32.* kBase=21' });
    expect(wordsOf('function constants', 1, true)).toEqual([421]);
    expect(wordsOf('function constants', 1)).toEqual([0x10000000 + 42]);
    expect(() => simulator.configure({ wrongKernel: '(' })).toThrow(/not a regular expression/);
  });

  test('sums the loads of a range of a buffer', () => {
    simulator.configure({ trace: true });
    run('shared_word');
    const trace = simulator.trace();
    // Each of four SIMD groups loads the word at 2,048 with all its lanes.
    expect(loadsWithin(trace, (offset) => offset >= 2048)).toEqual({
      laneLoads: 128,
      laneBytes: 512,
      bytes: 16,
    });
    expect(loadsWithin(trace, (offset) => offset < 40).bytes).toBe(40);
  });

  test('tells single, contiguous loads from repeated and strided ones', () => {
    run('traced');
    expect(simulator.trace()).toEqual([]);
    simulator.configure({ trace: true });
    run('traced', false);
    run('traced', true);
    const both = {
      kernel: 'traced',
      arguments: ['words'],
      threadgroups: 2,
      distinctBytes: 2048,
      contiguousSimdLoads: 4,
    };
    expect(simulator.trace()).toMatchObject([
      { ...both, bytes: 2048, simdLoads: 4, runs: 4, bytesByWidth: { 16: 2048 } },
      { ...both, bytes: 4096, simdLoads: 8, runs: 4 + 128, bytesByWidth: { 16: 4096 } },
    ]);
  });

  test.each([
    [{ noDefaultDevice: true }, undefined],
    [{ noDevice: true }, 'nil'],
    [{ compileError: 'no compiler' }, 'no compiler'],
    [{ pipelineError: 'no pipeline' }, 'no pipeline'],
    [{ failCommandBuffer: 1 }, expect.stringContaining('injected')],
    [{ failCommandBuffer: 2 }, undefined],
    [{ failAllocation: 1 }, 'nil'],
    [{ nilFrom: 'commandBuffer' }, 'nil'],
  ] as const)('injects %j', (settings, error) => {
    simulator.configure(settings);
    expect(run('increment').error).toEqual(error);
  });

  test('injects wrong answers', () => {
    simulator.configure({ wrongKernel: 'lanes' });
    expect(wordsOf('increment', 2)).toEqual([1, 2]);
    simulator.configure({ wrongKernel: 'incr' });
    expect(wordsOf('increment', 2)).toEqual([0x10000001, 0x10000002]);
    simulator.configure({ wrongKernel: '', brokenSimd: true });
    expect(wordsOf('across_lanes', 9)[8]).toBe(1);
  });

  test('holds a pipeline to a low thread limit', () => {
    simulator.configure({ maxThreadsPerPipeline: 32 });
    expect(run('increment').error).toMatch(/limit of 32/);
    expect(simulator.violations()).toHaveLength(1);
  });

  test('has the smaller buffers of the paravirtual device', () => {
    simulator.configure({ profile: 'paravirtual' });
    expect(run('huge buffer').error).toBe('nil');
    expect(simulator.violations()).toEqual([expect.stringContaining('maxBufferLength')]);
  });
});
