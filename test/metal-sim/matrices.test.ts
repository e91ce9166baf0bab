import { describeSeeded, expectCaught, range, run, simulator, wordsOf } from './seeded/addon';

const productOf = (kernel: string, transposed = false) =>
  Array.from(new Float32Array(run(kernel, transposed).words!.buffer, 0, 256));

/** What the `product` kernels compute, in float64. */
const expectedProduct = (transposed = false) =>
  range(256, (index) => {
    const [quarter, first, second] = [index >> 6, (index >> 3) & 7, index & 7];
    const [row, column] = transposed ? [second, first] : [first, second];
    const start = ((quarter >> 1) * 8 + row) * 16 + (quarter & 1) * 8;
    return range(8, (k) => ((start + k) / 8) * (column * 16 + k)).reduce((a, b) => a + b, 1);
  });

describeSeeded('simulated SIMD-group matrices', () => {
  test.each(['product_f32', 'product_mixed'])('load, multiply and store in %s', (kernel) => {
    expect(productOf(kernel)).toEqual(expectedProduct());
    expect(productOf(kernel, true)).toEqual(expectedProduct(true));
  });

  test('round a sum of halves at each term', () => {
    const exact = expectedProduct();
    const errors = productOf('product_f16').map((value, i) => Math.abs(value / exact[i] - 1));
    // One rounding is wrong by at most 2^-11.
    expect(Math.max(...errors)).toBeGreaterThan(2 ** -11);
    expect(Math.max(...errors)).toBeLessThan(8 * 2 ** -11);
  });

  test("lie in the lanes as on Apple's GPUs", () => {
    const laneOfPair = [
      [0, 1, 8, 9],
      [2, 3, 10, 11],
      [4, 5, 12, 13],
      [6, 7, 14, 15],
      [16, 17, 24, 25],
      [18, 19, 26, 27],
      [20, 21, 28, 29],
      [22, 23, 30, 31],
    ].flat();
    const expected = range(64, (i) => 2 * laneOfPair.indexOf(i >> 1) + (i & 1));
    expect(wordsOf('lane_elements', 64)).toEqual(expected);
  });

  test('may lie in another order, which only their elements show', () => {
    simulator.configure({ matrices: 'reordered' });
    expect(wordsOf('lane_elements', 64)).toEqual(range(64, (i) => i));
    expect(productOf('product_f32')).toEqual(expectedProduct());
  });

  test('may give wrong products', () => {
    simulator.configure({ matrices: 'wrong' });
    expect(productOf('product_f32')).not.toEqual(expectedProduct());
  });

  test.each([{ matrices: 'absent' }, { simdWidth: 64 }, { profile: 'paravirtual' }] as const)(
    'are missing with %j, and other kernels still run',
    (settings) => {
      simulator.configure(settings);
      expect(run('product_f32').error).toMatch(/no SIMD-group matrices/);
      expect(run('increment').error).toBeUndefined();
    },
  );

  test('are counted apart from other arithmetic, with the bytes that they load', () => {
    run('product_mixed');
    expect(simulator.counters().work).toMatchObject({
      matrixMultiplyAdds: 4 * 2 * 512,
      multiplyAdds: 0,
      wideOperations: 0,
      threadgroupBytesRead: 4 * (2 * 128 + 256),
    });
  });

  test('show in the trace as two elements a lane', () => {
    simulator.configure({ trace: true });
    run('matrix_past_end');
    expect(simulator.trace()).toMatchObject([
      { simdLoads: 4, contiguousSimdLoads: 4, distinctBytes: 256, bytesByWidth: { 8: 1024 } },
    ]);
  });

  test.each([
    ['matrix_past_end', /matrices.metal:\d+: a load of 32 bytes at offset 4092 .* out of bounds/],
    ['uneven_matrix_load', /divergent matrix load/],
    ['skipped_matrix_load', /divergent matrix load/],
    ['uneven_matrix_store', /divergent matrix store/],
    ['divergent_product', /divergent matrix operation: thread 16 has returned/],
    ['matrix_before_barrier', /a load of 32 bytes .* races with a store/],
    ['elements_before_barrier', /a load of 4 bytes .* races with a store/],
    ['overlapping_matrix_stores', /a store of 32 bytes .* races with a store/],
    ['third_element', /an array index is out of bounds/],
  ])('fail the command buffer of the kernel %s', (name, violation) => {
    for (const { error } of expectCaught(name, violation)) expect(error).toMatch(violation);
  });
});
