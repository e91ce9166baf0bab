// The CPU backend: short operations run on the caller, and long ones on a thread of their own.
#include "core/backend.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <utility>

#include "core/error.h"
#include "cpu/memory.h"
#include "cpu/operations.h"

namespace metalkv::cpu {
namespace {

// The longest that an operation is expected to hold up its caller.
constexpr double kInlineNanoseconds = 4e6;

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const BackendOptions& options)
      : kernels_(chooseKernels()), pool_(options.threads) {}

  ~CpuBackend() override {
    {
      const std::lock_guard lock(mutex_);
      pool_.cancel();
    }
    queued_.notify_one();
    if (runner_.joinable()) runner_.join();
  }

  BackendInfo info() const override {
    return {.name = std::string("CPU (") + kernels_.name + ")",
            .maxBufferBytes = physicalMemoryBytes()};
  }

  BackendStats stats() const override { return stats_; }

  std::unique_ptr<Buffer> allocate(uint64_t bytes) override { return mapBuffer(bytes); }

  std::unique_ptr<Buffer> adopt(void* native, uint64_t bytes) override {
    return std::make_unique<Buffer>(static_cast<std::byte*>(native), bytes);
  }

  bool runAtOnce(const Op& op) override {
    // Failed work never completes, so an idle queue is also a healthy one.
    if (completed() != submitted_) return false;
    const Context context = contextFor(op);
    if (context.nanoseconds > kInlineNanoseconds * context.threads && startRunner()) return false;
    try {
      execute(op, context);
    } catch (const std::bad_alloc&) {
      throw Error("ERR_OUT_OF_MEMORY", "The system refused the working memory of a CPU operation");
    }
    stats_.dispatches++;
    return true;
  }

  Ticket submit(Op op) override { return runAtOnce(op) ? 0 : enqueue(std::move(op)); }

  void flush() override {}  // queued work starts at once

  Ticket completed() override { return completed_.load(std::memory_order_acquire); }

  void wait(Ticket ticket) override {
    std::unique_lock lock(mutex_);
    ended_.wait(lock, [&] { return completed() >= ticket || failure_; });
    throwIfFailed();
  }

  Turn yieldTurn() override {
    wait(submitted_);
    return {};
  }

 private:
  Context contextFor(const Op& op) {
    const double nanoseconds = std::visit([](const auto& any) { return estimate(any); }, op);
    return {kernels_, pool_, pool_.threadsFor(nanoseconds), nanoseconds};
  }

  static void execute(const Op& op, const Context& context) {
    std::visit([&](const auto& any) { run(any, context); }, op);
  }

  // False if the system has no thread to give.
  bool startRunner() {
    try {
      if (!runner_.joinable()) runner_ = std::thread([this] { runQueue(); });
      return true;
    } catch (const std::system_error&) {
      return false;
    }
  }

  Ticket enqueue(Op op) {
    {
      const std::lock_guard lock(mutex_);
      throwIfFailed();
      queue_.push_back(std::move(op));
    }
    queued_.notify_one();
    stats_.dispatches++;
    return ++submitted_;
  }

  void runQueue() {
    std::unique_lock lock(mutex_);
    while (!failure_) {
      queued_.wait(lock, [this] { return !queue_.empty() || pool_.cancelled(); });
      if (pool_.cancelled()) return;
      const Op op = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      try {
        execute(op, contextFor(op));
        lock.lock();
        completed_.fetch_add(1, std::memory_order_release);
      } catch (const std::bad_alloc&) {
        lock.lock();
        failure_ = "the system refused its working memory";
      } catch (...) {
        lock.lock();
        failure_ = "an unexpected exception";
      }
      ended_.notify_all();
    }
  }

  void throwIfFailed() const {
    if (failure_) {
      throw Error("ERR_DEVICE", std::string("A queued CPU operation failed: ") + failure_);
    }
  }

  const Kernels& kernels_;
  Pool pool_;  // used by the runner while work is queued, and otherwise by the caller
  BackendStats stats_;
  Ticket submitted_ = 0;
  std::atomic<Ticket> completed_{0};
  std::thread runner_;

  std::mutex mutex_;  // guards all below
  std::condition_variable queued_;
  std::condition_variable ended_;
  std::deque<Op> queue_;
  const char* failure_ = nullptr;
};

}  // namespace
}  // namespace metalkv::cpu

std::unique_ptr<metalkv::Backend> metalkv::openCpuBackend(const BackendOptions& options) {
  return std::make_unique<cpu::CpuBackend>(options);
}
