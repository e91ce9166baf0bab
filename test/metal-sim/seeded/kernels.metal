// Most of these kernels are right when `faulty` is 0, and have one fault when it is 1.
#include <metal_stdlib>

using namespace metal;

// `words` has 1,024 elements, which start as their own index. Threadgroups have 64 threads.
#define ARGUMENTS                                                        \
  device uint *words [[buffer(0)]], constant uint &faulty [[buffer(1)]], \
      uint id [[thread_position_in_grid]], uint local [[thread_index_in_threadgroup]]

constant constexpr uint kWords = 1024;
constant constexpr uint kThreads = 64;

kernel void increment(ARGUMENTS) { words[id] += 1; }

// ---- Memory

kernel void store_past_end(ARGUMENTS) { words[kWords - 1 - id + faulty] = 0; }

kernel void load_before_start(ARGUMENTS) { words[id] = *(words + id - faulty * 128); }

kernel void misaligned_vector(ARGUMENTS) {
  words[512 + id] = (*reinterpret_cast<device uint4*>(words + 4 - faulty)).y;
}

kernel void past_threadgroup_array(ARGUMENTS) {
  threadgroup uint board[kThreads];
  threadgroup uint* cell = board + local;
  cell[faulty] = id;
}

kernel void past_thread_array(ARGUMENTS) {
  uint values[4] = {1, 2, 3, 4};
  words[id] = values[3 + faulty];
}

kernel void uninitialized_threadgroup(ARGUMENTS) {
  threadgroup uint board[kThreads];
  if (faulty == 0 || id < kThreads) board[local] = id;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  words[id] = board[local ^ 1];
}

// ---- Races

kernel void missing_barrier(ARGUMENTS) {
  threadgroup uint board[kThreads];
  board[local] = id;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  words[id] = board[local ^ 32];
  if (faulty == 0) threadgroup_barrier(mem_flags::mem_threadgroup);
  board[local] = 0;
}

kernel void wrong_barrier_flags(ARGUMENTS) {
  threadgroup uint board[kThreads];
  board[local] = id;
  threadgroup_barrier(faulty != 0 ? mem_flags::mem_device : mem_flags::mem_threadgroup);
  words[id] = board[local ^ 1];
}

kernel void beyond_simdgroup_barrier(ARGUMENTS) {
  threadgroup uint board[kThreads];
  board[local] = 0;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  board[local] = id;
  simdgroup_barrier(mem_flags::mem_threadgroup);
  words[id] = board[local ^ (faulty != 0 ? 32 : 16)];
}

kernel void across_threadgroups(ARGUMENTS) {
  words[id] = 1;
  threadgroup_barrier(mem_flags::mem_device);
  words[512 + id] = words[id ^ (faulty != 0 ? kThreads : 1)];
}

kernel void plain_counter(ARGUMENTS) {
  if (faulty != 0) {
    words[0] += 1;
  } else {
    atomic_fetch_add_explicit(reinterpret_cast<device atomic_uint*>(words), 1,
                              memory_order_relaxed);
  }
}

// ---- Divergence

kernel void return_before_barrier(ARGUMENTS) {
  if (faulty != 0 && local == 5) return;
  threadgroup_barrier(mem_flags::mem_none);
}

kernel void two_barriers(ARGUMENTS) {
  if (local < faulty * 32) {
    threadgroup_barrier(mem_flags::mem_none);
  } else {
    threadgroup_barrier(mem_flags::mem_none);
  }
}

kernel void divergent_simd_sum(ARGUMENTS) {
  if (local < (faulty != 0 ? 16 : 32)) words[id] = simd_sum(id);
  words[id] += simd_max(id);
}

kernel void shuffle_from_inactive(ARGUMENTS) {
  if (local % 32 >= 16) return;
  words[id] = simd_shuffle_xor(id, ushort(faulty != 0 ? 16 : 8));
}

kernel void uneven_shuffle(ARGUMENTS) {
  words[id] = simd_shuffle_xor(id, ushort(1 + faulty * (local % 2)));
}

// ---- Arithmetic

kernel void divide_by_zero(ARGUMENTS) { words[id] /= 1 - faulty; }

kernel void wide_shift(ARGUMENTS) { words[id] <<= 31 + faulty; }

kernel void signed_overflow(ARGUMENTS) { words[id] = INT_MAX + int(faulty); }

kernel void float_out_of_range(ARGUMENTS) { words[id] = uint(float(id) - 2.0f * faulty); }

// ---- Right either way: the test checks their results

kernel void subnormals(ARGUMENTS) {
  const uint bits = words[id];
  words[id] = as_type<uint>(as_type<float>(bits) * float(2 + faulty));
  words[512 + id] = as_type<uint>(float(as_type<half>(ushort(bits))) * 0x1p24f);
}

kernel void across_lanes(ARGUMENTS) {
  device uint* out = words + 8 * id;
  out[0] = uint(simd_sum(float(id)));
  out[1] = uint(-simd_min(-int(id)));
  out[2] = simd_prefix_exclusive_sum(id);
  out[3] = simd_prefix_inclusive_sum(id);
  out[4] = simd_broadcast(id, 3);
  out[5] = simd_shuffle_down(uint2(0, id), 1).y;
  out[6] = uint(simd_shuffle_up(half(id), 2));
  out[7] = simd_any(id == 40);
}

kernel void vector_functions(ARGUMENTS) {
  if (id > 0) return;
  const uint4 first = *reinterpret_cast<device uint4*>(words);
  float4 values(first);
  values.zw = values.yx * 10.0f;
  device uint4* out = reinterpret_cast<device uint4*>(words + 4);
  out[0] = uint4(values);
  out[1] = select(first, uint4(9), first > 1);
  out[2] = uint4(as_type<uchar4>(0x04030201));
  out[3] = uint4(clz(first.w), popcount(first.w), uint2(rint(float2(2.5f, 3.5f))));
  out[4] = uint4(clamp(int4(first) - 1, 0, 1).wzyx) + uint(dot(values, values));
}

// Loads 128 vectors of the first half, side by side or strided, then all of them again or none.
kernel void traced(ARGUMENTS) {
  const device uint4* quads = reinterpret_cast<const device uint4*>(words);
  const uint4 own = quads[faulty != 0 ? id % 32 * 4 + id / 32 : id];
  const uint4 other = faulty != 0 ? uint4(quads[id]) : uint4(0);
  reinterpret_cast<device uint4*>(words)[128 + id] = own + other;
}

kernel void shared_word(ARGUMENTS) { words[id] += words[512]; }

kernel void counted(ARGUMENTS) {
  threadgroup float4 values[kThreads];
  values[local] = float4(float(words[id]));
  simdgroup_barrier(mem_flags::mem_none);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float sum = 0.0f;
  for (uint turn = 0; turn < 3 + faulty; turn++) {
    const float4 other = values[local ^ turn];
    sum = fma(sum, 0.5f, simd_shuffle_xor(dot(other, other), 1));
  }
  words[id] = as_type<uint>(sum) >> 23;
}

kernel void wide_offsets(ARGUMENTS) {
  uint sum = 0;
  for (uint turn = 0; turn < words[4]; turn++) {
    sum += faulty != 0 ? words[ulong(turn) * 128 + id] : words[turn * 128 + id];
  }
  words[512 + id] = sum;
}

// ---- For the scenarios of the host

kernel void add(ARGUMENTS, const device uint* first [[buffer(2)]],
                const device uint* second [[buffer(3)]]) {
  words[id] = first[id] + second[id];
}

constant uint kBase [[function_constant(0)]];
constant bool kHasExtra [[function_constant(1)]];
constant uint kDouble = 2 * kBase;

template <typename T, int kFactor>
kernel void specialized(ARGUMENTS, threadgroup T* board [[threadgroup(0)]]) {
  board[local] = T(kDouble * kFactor);
  const bool hasExtra = is_function_constant_defined(kHasExtra) && kHasExtra;
  words[id] = uint(board[local]) + (hasExtra ? 1 : 0);
}

typedef decltype(specialized<float, 1>) Specialized;
template [[host_name("specialized_f32")]] kernel Specialized specialized<float, 1>;
template [[host_name("specialized_f16")]] kernel void specialized<half, 10>(device uint*,
                                                                            constant uint&, uint,
                                                                            uint,
                                                                            threadgroup half*);

template <uint kCount>
kernel void large(ARGUMENTS) {
  threadgroup float board[kCount];
  board[local] = 0.0f;
}

template [[host_name("fits")]] kernel decltype(large<8192>) large<8192>;
template [[host_name("too_large")]] kernel decltype(large<8193>) large<8193>;
