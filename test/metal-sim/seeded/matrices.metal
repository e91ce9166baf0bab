// Kernels with SIMD-group matrices. This follows kernels.metal, and has its arguments.

// Fills 256 values with 0, 1, 2 and so on.
template <typename T>
void countInto(threadgroup T* values, uint local) {
  for (uint i = local; i < 256; i += kThreads) values[i] = T(i);
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

device float* floatsOf(device uint* words) { return reinterpret_cast<device float*>(words); }

// ---- The test checks their results

// With a 16 x 16 source, each of four SIMD groups multiplies one quarter by another, transposed.
template <typename Operand, typename Sum>
kernel void product(ARGUMENTS) {
  threadgroup Operand source[256];
  threadgroup Sum sums[128];
  countInto(source, local);
  const uint quarter = id / 32;
  simdgroup_matrix<Operand, 8, 8> a, b;
  simdgroup_load(a, source, 16, ulong2(quarter % 2 * 8, quarter / 2 * 8));
  simdgroup_load(b, source, 16, 0, true);
  simdgroup_matrix<Sum, 8, 8> scaled, sum;
  simdgroup_multiply(scaled, a, simdgroup_matrix<Operand, 8, 8>(Operand(0.125f)));
  simdgroup_multiply_accumulate(sum, scaled, b, make_filled_simdgroup_matrix<Sum, 8>(1.0f));
  simdgroup_store(sum, sums + local / 32 * 64, 8, 0, faulty != 0);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint i = 0; i < 2; i++) floatsOf(words)[2 * id + i] = float(sums[2 * local + i]);
}

template [[host_name("product_f32")]] kernel decltype(product<float, float>) product<float, float>;
template [[host_name("product_mixed")]] kernel decltype(product<half, float>) product<half, float>;
template [[host_name("product_f16")]] kernel decltype(product<half, half>) product<half, half>;

// Each lane writes which elements it holds.
kernel void lane_elements(ARGUMENTS) {
  threadgroup float source[256];
  countInto(source, local);
  simdgroup_float8x8 matrix;
  simdgroup_load(matrix, source);
  const float2 own = reinterpret_cast<thread float2&>(matrix.thread_elements());
  words[2 * id] = uint(own.x);
  words[2 * id + 1] = uint(matrix.thread_elements()[1]);
}

// ---- Each has one fault when `faulty` is 1

// Copies a matrix of device memory for each SIMD group.
kernel void matrix_past_end(ARGUMENTS) {
  simdgroup_float8x8 matrix;
  simdgroup_load(matrix, floatsOf(words) + kWords - 64, 8 + faulty);
  simdgroup_store(matrix, floatsOf(words) + id / 32 * 64);
}

kernel void uneven_matrix_load(ARGUMENTS) {
  simdgroup_float8x8 matrix;
  simdgroup_load(matrix, floatsOf(words) + faulty * (local % 2));
}

kernel void skipped_matrix_load(ARGUMENTS) {
  simdgroup_float8x8 matrix;
  if (local < (faulty != 0 ? 16 : 32)) simdgroup_load(matrix, floatsOf(words));
}

kernel void uneven_matrix_store(ARGUMENTS) {
  simdgroup_store(simdgroup_float8x8(1.0f), floatsOf(words) + id / 32 * 128,
                  8 + faulty * (local % 2));
}

kernel void divergent_product(ARGUMENTS) {
  if (local >= (faulty != 0 ? 16 : 32)) return;
  simdgroup_float8x8 matrix(2.0f);
  simdgroup_multiply(matrix, matrix, matrix);
}

kernel void matrix_before_barrier(ARGUMENTS) {
  threadgroup float values[128];
  values[2 * local] = values[2 * local + 1] = 1.0f;
  simdgroup_barrier(faulty != 0 ? mem_flags::mem_none : mem_flags::mem_threadgroup);
  simdgroup_float8x8 matrix;
  simdgroup_load(matrix, values + local / 32 * 64);
}

kernel void elements_before_barrier(ARGUMENTS) {
  threadgroup float values[128];
  simdgroup_store(simdgroup_float8x8(1.0f), values + local / 32 * 64);
  if (faulty == 0) simdgroup_barrier(mem_flags::mem_threadgroup);
  words[id] = uint(values[2 * local]);
}

kernel void overlapping_matrix_stores(ARGUMENTS) {
  simdgroup_store(simdgroup_float8x8(1.0f), floatsOf(words) + id / 32 * (64 - faulty));
}

kernel void third_element(ARGUMENTS) {
  words[id] = uint(simdgroup_float8x8(1.0f).thread_elements()[1 + faulty]);
}
