// Times what the machine can do at best, for limits.ts. Each line of input names a loop, a number
// of threads and an amount (bytes, or floating-point operations), and is answered with seconds.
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

#include "cpu/memory.h"

namespace {

#if defined(__AVX512F__)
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
      if (name != "fma") shares[i].source = source.atLeast(amount) + i * each;
      if (name == "memcpy") shares[i].target = target.atLeast(amount) + i * each;
    }
    std::cout << timeThreads(loops.at(name), shares) << '\n' << std::flush;
  }
}
