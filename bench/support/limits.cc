// Times what the machine can do at best, for limits.ts. Each line of input names a loop, a number
// of threads and an amount (bytes, values or floating-point operations), and is answered with
// seconds.
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <iostream>
#include <map>
#include <string>
#include <thread>
#include <vector>

#ifdef __aarch64__
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

#include "cpu/memory.h"

namespace {

using metalkv::DType;

#if defined(__AVX512VNNI__)
constexpr size_t kVectorBytes = 64;
constexpr size_t kChains = 16;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
constexpr size_t kChains = 12;
#else
constexpr size_t kVectorBytes = 16;
constexpr size_t kChains = 24;
#endif
constexpr size_t kLineBytes = 64;

using Words = uint64_t __attribute__((vector_size(kVectorBytes), may_alias));
using Floats = float __attribute__((vector_size(kVectorBytes)));

using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));

// The two instructions that the vector extension lacks: widening f16, and multiplying 16-bit pairs.
#if defined(__AVX512VNNI__)
Floats widen(const void* at) { return _mm512_cvtph_ps(*static_cast<const __m256i*>(at)); }
Ints addProducts(Ints sums, Shorts a, Shorts b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
#elif defined(__AVX2__)
Floats widen(const void* at) { return _mm256_cvtph_ps(*static_cast<const __m128i*>(at)); }
Ints addProducts(Ints sums, Shorts a, Shorts b) {
  return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
#elif defined(__aarch64__)
Floats widen(const void* at) { return vcvt_f32_f16(*static_cast<const float16x4_t*>(at)); }
Ints addProducts(Ints sums, Shorts a, Shorts b) {
  const auto [x, y] = std::array{int16x8_t(a), int16x8_t(b)};
  return vmlal_high_s16(vmlal_s16(sums, vget_low_s16(x), vget_low_s16(y)), x, y);
}
#else
// Without an instruction that widens f16, its conversion counts as free.
Floats widen(const void* at) { return *static_cast<const Floats*>(at); }
Ints addProducts(Ints sums, Shorts a, Shorts b) {
  return sums + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
}
#endif

// One thread's part of the work.
struct Share {
  const std::byte* source;
  std::byte* target;
  uint64_t amount;
};

template <typename T>
void keep(const T& value) {
  asm volatile("" : : "m"(value) : "memory");
}

// One core has more loads in flight on several streams, or with prefetches, than on a bare one.
template <size_t kStreams, size_t kPrefetchBytes>
void read(Share share) {
  const uint64_t length = share.amount / kStreams / kLineBytes * kLineBytes;
  Words sum{};
  for (uint64_t offset = 0; offset < length; offset += kLineBytes) {
    for (size_t stream = 0; stream < kStreams; stream++) {
      const std::byte* line = share.source + stream * length + offset;
      if (kPrefetchBytes > 0) __builtin_prefetch(line + kPrefetchBytes);
      for (size_t at = 0; at < kLineBytes; at += kVectorBytes) {
        sum ^= *reinterpret_cast<const Words*>(line + at);
      }
    }
  }
  keep(sum);
}

void copy(Share share) { std::memcpy(share.target, share.source, share.amount); }

// Enough independent chains to hide the latency of every multiply-add unit.
void multiplyAdd(Share share) {
  constexpr uint64_t kOperationsPerStep = 2 * kChains * kVectorBytes / sizeof(float);
  std::array<Floats, kChains> chains{};
  for (size_t i = 0; i < kChains; i++) chains[i] += static_cast<float>(share.amount + i);
  for (uint64_t step = 0; step < share.amount / kOperationsPerStep; step++) {
#pragma GCC unroll 24
    for (Floats& chain : chains) chain = chain * 0.75F + 0.25F;
  }
  Floats sum{};
#pragma GCC unroll 24
  for (const Floats& chain : chains) sum += chain;
  keep(sum);
}

// Hides a value from the compiler, which could otherwise drop or merge the work on it.
template <typename Vector>
Vector hidden(Vector vector) {
#ifdef __aarch64__
  asm volatile("" : "+w"(vector));
#else
  asm volatile("" : "+v"(vector));
#endif
  return vector;
}

// The next vector of a cache, as the floats or the 16-bit integers that are multiplied.
template <DType kType>
auto converted(const Shorts& stored, size_t index) {
  if constexpr (kType == DType::F32) return Floats(stored);
  if constexpr (kType == DType::F16) return widen(&stored);
  if constexpr (kType == DType::BF16) return Floats(Ints(stored) << 16);
  if constexpr (kType == DType::Q8) return stored >> 8;
  if constexpr (kType == DType::Q4) return index % 2 == 0 ? stored >> 12 : (stored >> 4) & 15;
}

// Only the arithmetic that decoding cannot do without: each value comes from the nearest cache, is
// converted, and is multiplied with each query head of its group. There is no softmax.
template <DType kType, size_t kHeads>
void products(Share share) {
  constexpr bool kCodes = isQuantized(kType);
  constexpr size_t kVectors = 8;
  alignas(kLineBytes) Shorts stored[kVectors] = {};
  auto factor = converted<kType>(stored[0], 0);
  [[maybe_unused]] Ints sums[kVectors] = {};
  for (uint64_t done = 0; done < share.amount; done += sizeof stored / (kCodes ? 2 : 4)) {
    keep(stored);
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; i++) {
      const auto value = converted<kType>(stored[i], i);
#pragma GCC unroll 8
      for (size_t head = 0; head < kHeads; head++) {
        factor = hidden(factor);
        if constexpr (kCodes) {
          Ints& sum = sums[(i * kHeads + head) % kVectors];
          sum = hidden(addProducts(sum, value, factor));
        } else {
          hidden(value * factor);  // takes the unit that a multiply-add does, and waits for no sum
        }
      }
    }
  }
}

using Loop = void (*)(Share);

// The clock starts once every thread is running.
double timeThreads(Loop loop, const std::vector<Share>& shares) {
  std::atomic<size_t> absent{shares.size()};
  const auto meet = [&] {
    absent--;
    while (absent > 0) std::this_thread::yield();
  };
  std::vector<std::thread> helpers;
  for (size_t i = 1; i < shares.size(); i++) {
    helpers.emplace_back([&, i] {
      meet();
      loop(shares[i]);
    });
  }
  meet();
  const auto start = std::chrono::steady_clock::now();
  loop(shares[0]);
  for (std::thread& helper : helpers) helper.join();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Memory as the CPU backend maps it, which has been written before anything is timed.
class Memory {
 public:
  std::byte* atLeast(uint64_t bytes) {
    if (!buffer_ || buffer_->size() < bytes) {
      buffer_ = metalkv::cpu::mapBuffer(bytes);
      std::memset(buffer_->data(), 1, bytes);
    }
    return buffer_->data();
  }

 private:
  std::unique_ptr<metalkv::Buffer> buffer_;
};

}  // namespace

int main() {
  const std::map<std::string, Loop> loops{
      {"read", read<1, 0>},
      {"read-ahead", read<1, 4096>},
      {"read-streams", read<4, 0>},
      {"read-streams-ahead", read<4, 1024>},
      {"memcpy", copy},
      {"fma", multiplyAdd},
      {"products-f32-4", products<DType::F32, 4>},
      {"products-f16-1", products<DType::F16, 1>},
      {"products-f16-4", products<DType::F16, 4>},
      {"products-f16-8", products<DType::F16, 8>},
      {"products-bf16-4", products<DType::BF16, 4>},
      {"products-q8-4", products<DType::Q8, 4>},
      {"products-q4-4", products<DType::Q4, 4>},
  };
  Memory source;
  Memory target;
  std::string name;
  uint64_t threads = 0;
  uint64_t amount = 0;
  while (std::cin >> name >> threads >> amount) {
    const uint64_t each = amount / threads / kLineBytes * kLineBytes;
    std::vector<Share> shares(threads, Share{nullptr, nullptr, each});
    for (uint64_t i = 0; i < threads; i++) {
      if (name.starts_with("read") || name == "memcpy")
        shares[i].source = source.atLeast(amount) + i * each;
      if (name == "memcpy") shares[i].target = target.atLeast(amount) + i * each;
    }
    std::cout << timeThreads(loops.at(name), shares) << '\n' << std::flush;
  }
}
