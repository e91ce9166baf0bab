// The threads that share one operation's tasks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/scratch.h"

namespace metalkv::cpu {

// One thread at a time calls `run`, and works alongside helpers that start on first need.
class Pool {
 public:
  // The scratch memory is the thread's own, and is empty at the start of each task.
  using Task = std::function<void(size_t index, Scratch& scratch)>;

  explicit Pool(uint32_t threads) : threads_(threads) {}
  ~Pool();

  // How many threads are worth waking for work that would take one of them this long.
  uint32_t threadsFor(double nanoseconds) const;

  // Runs tasks 0 to `count` - 1, on the caller alone if `threads` is 1. Rethrows a task's failure.
  void run(size_t count, uint32_t threads, const Task& task);

  // From any thread, and for good: skips tasks that have not begun. Long tasks poll `cancelled`.
  void cancel() { cancelled_.store(true, std::memory_order_relaxed); }
  bool cancelled() const { return cancelled_.load(std::memory_order_relaxed); }

 private:
  struct Job {
    const Task& task;
    size_t count;
    std::atomic<size_t> next{0};
    std::exception_ptr failure{};  // guarded by the mutex
  };

  void startHelpers(size_t count);
  void help();
  void work(Job& job, Scratch& scratch);

  const uint32_t threads_;
  Scratch scratch_;  // of whoever calls `run`
  std::vector<std::thread> helpers_;
  std::atomic<bool> cancelled_{false};

  // All below changes only under the mutex. The counts are atomic so that threads can spin on them.
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable left_;
  Job* job_ = nullptr;
  std::atomic<uint32_t> vacancies_{0};  // helpers that may still join the job
  std::atomic<uint32_t> working_{0};    // helpers that are in it
};

}  // namespace metalkv::cpu
