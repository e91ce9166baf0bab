// The order of work, its threads, and its failures.
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <new>
#include <thread>

#include "core/error.h"
#include "fixture.h"

namespace {

std::atomic<bool> refuseScratch{false};

}  // namespace

// The backend's scratch memory is this program's only over-aligned array.
void* operator new[](size_t size, std::align_val_t alignment) {
  void* memory = nullptr;
  if (refuseScratch || posix_memalign(&memory, static_cast<size_t>(alignment), size) != 0) {
    throw std::bad_alloc();
  }
  return memory;
}

void operator delete[](void* memory, std::align_val_t /*alignment*/) noexcept { std::free(memory); }

namespace metalkv::test {
namespace {

template <class Action>
std::string codeThrownBy(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.code();
  }
  return "nothing";
}

// Queries of one head over `pages` views of the same 1,024 tokens: much work in little memory.
AttendOp attendOverZeros(Fixture& f, uint32_t queries, uint32_t pages) {
  constexpr uint32_t kTokens = 1024;
  const Format plane{.dtype = DType::F32, .heads = 1, .dim = 64};
  Buffer* zeros = f.buffer(kTokens * plane.tokenBytes());
  std::memset(zeros->data(), 0, zeros->size());
  AttendOp op;
  op.planes = {plane, plane};
  op.queries = {{zeros, 0, DType::F32, Layout::BTHD, 1, queries, 1, 64}};
  op.valuePlane = 1;
  for (uint32_t page = 0; page < pages; page++) {
    op.segments.push_back({zeros, {}, kTokens, 0, page * kTokens, 0});
  }
  op.runs = {{0, 0, queries, pages * kTokens - queries}};
  op.out = f.dense(DType::F32, Layout::BTHD, 1, queries, 1, 64);
  return op;
}

void keepsOrder(Fixture& f) {
  const std::unique_ptr<Backend> backend = openCpuBackend({.threads = 1});
  const AttendOp attend = attendOverZeros(f, 32, 48);
  Buffer* copied = f.buffer(4);
  const CopyOp copy{{{attend.out.buffer, attend.out.offset, copied, 0, 4}}};
  expect(backend->submit(copy) == 0, "short work runs at once");

  const Ticket first = backend->submit(attend);
  const Ticket second = backend->submit(copy);
  expect(first > 0, "long work is queued");
  std::thread waiter([&] { backend->wait(first); });
  backend->wait(second);
  waiter.join();
  expect(backend->completed() >= std::max(first, second), "both are complete");
  expect(readFloat(copied->data(), DType::F32) == 0, "short work follows the long work before it");
  expect(backend->submit(copy) == 0, "short work runs at once again");
  expect(backend->stats().dispatches == 4, "every operation is counted");
}

// The work would take minutes, so a backend that finishes it meets the runner's time limit.
void stopsEarly(Fixture& f) {
  const AttendOp attend = attendOverZeros(f, 1024, 200000);
  const std::unique_ptr<Backend> backend = openCpuBackend({.threads = f.between(1, 3)});
  backend->submit(attend);
  backend->submit(attend);
  std::this_thread::sleep_for(std::chrono::milliseconds(f.between(0, 20)));
  expect(backend->completed() == 0, "the work is still running");
}

void failsForGood(Fixture& f) {
  const AttendOp small = attendOverZeros(f, 1, 1);
  const AttendOp large = attendOverZeros(f, 1024, 64);
  const std::unique_ptr<Backend> backend = openCpuBackend({.threads = f.between(1, 3)});
  refuseScratch = true;
  const std::string atOnce = codeThrownBy([&] { backend->submit(small); });
  const std::string queued = codeThrownBy([&] { backend->wait(backend->submit(large)); });
  refuseScratch = false;
  expect(atOnce == "ERR_OUT_OF_MEMORY", "work that runs at once is refused");
  expect(queued == "ERR_DEVICE", "queued work fails");
  expect(backend->completed() == 0, "failed work never completes");
  expect(codeThrownBy([&] { backend->submit(small); }) == "ERR_DEVICE", "the failure stays");
}

void reachesPast4GiB(Fixture& f) {
  constexpr uint32_t kTokens = (1U << 21) + 64;
  const Format plane{.dtype = DType::F32, .heads = 1, .dim = 512};
  const std::unique_ptr<Buffer> cache = f.backend.allocate(kTokens * plane.tokenBytes());
  expect(reinterpret_cast<uintptr_t>(cache->data()) % 4096 == 0, "a buffer is aligned");
  const Dense token = f.dense(DType::F32, Layout::BTHD, 1, 1, 1, plane.dim);
  writeToken(token.data(), plane, std::vector<float>(plane.dim, 0.5F));
  f.run(WriteOp{{{plane, token}}, {{cache.get(), {}, 1, 0, kTokens - 1, 0}}, Ring{kTokens, 0}});
  expect(readFloat(cache->data() + cache->size() - 4, DType::F32) == 0.5F,
         "the last token is written");

  AttendOp op;
  op.planes = {plane, plane};
  op.queries = {token};
  op.valuePlane = 1;
  op.segments = {{cache.get(), {}, kTokens, 0, 0, 0}};
  op.runs = {{0, 0, 1, kTokens - 1}};
  op.out = f.dense(DType::F32, Layout::BTHD, 1, 1, 1, plane.dim);
  op.window = 1;
  f.run(op);
  expect(readFloat(op.out.data(), DType::F32) == 0.5F, "the last token is attended");
}

void refusesUnknownIsa(Fixture& f) {
  const char* variable = std::getenv("METAL_KV_CPU_ISA");
  const std::string isa = variable ? variable : "";
  expect(f.backend.info().name == "CPU (" + isa + ")", "the name tells the instruction set");
  setenv("METAL_KV_CPU_ISA", "mmx", 1);
  const std::string code = codeThrownBy([] { openCpuBackend({}); });
  setenv("METAL_KV_CPU_ISA", isa.c_str(), 1);
  expect(code == "ERR_UNSUPPORTED", "an unknown instruction set is refused");
}

void refusesAbsurdBuffer(Fixture& f) {
  expect(codeThrownBy([&] { f.backend.allocate(uint64_t{1} << 60); }) == "ERR_OUT_OF_MEMORY",
         "it is refused");
}

}  // namespace

std::vector<Test> queueTests() {
  return {{"work runs in order, at once or queued", keepsOrder, 1},
          {"destruction stops a long prefill", stopsEarly, 3},
          {"a failure of queued work is final", failsForGood, 3},
          {"offsets reach past 4 GiB", reachesPast4GiB, 1},
          {"METAL_KV_CPU_ISA chooses the kernels", refusesUnknownIsa, 1},
          {"a buffer of an exabyte is refused", refusesAbsurdBuffer, 1}};
}

}  // namespace metalkv::test
