#include "cpu/pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>

namespace metalkv::cpu {
namespace {

// A thread's least share of work: a few times what it costs to wake it.
constexpr double kShareNanoseconds = 25'000;

// Long enough to bridge the gap between the layers of a step, which sleeping would make longer.
constexpr std::chrono::microseconds kSpinTime{50};

template <class Predicate>
void spinBriefly(Predicate done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!done() && std::chrono::steady_clock::now() < deadline) {
  }
}

}  // namespace

Pool::~Pool() {
  {
    const std::lock_guard lock(mutex_);
    cancel();
  }
  posted_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

uint32_t Pool::threadsFor(double nanoseconds) const {
  return static_cast<uint32_t>(
      std::max(1.0, std::min<double>(threads_, nanoseconds / kShareNanoseconds)));
}

void Pool::run(size_t count, uint32_t threads, const Task& task) {
  Job job{task, count};
  if (count <= 1 || threads <= 1) {
    work(job, scratch_);
  } else {
    const size_t helpers = std::min<size_t>(count, threads) - 1;
    startHelpers(helpers);
    std::unique_lock lock(mutex_);
    job_ = &job;
    vacancies_ = helpers;
    lock.unlock();
    for (size_t i = 0; i < helpers; i++) posted_.notify_one();

    work(job, scratch_);

    // A helper that has not woken by now is not waited for.
    lock.lock();
    job_ = nullptr;
    vacancies_ = 0;
    lock.unlock();
    const auto allLeft = [this] { return working_ == 0; };
    spinBriefly(allLeft);
    lock.lock();
    left_.wait(lock, allLeft);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

void Pool::startHelpers(size_t count) {
  try {
    while (helpers_.size() < count) helpers_.emplace_back([this] { help(); });
  } catch (const std::system_error&) {
    return;  // the threads that exist do all the tasks
  }
}

void Pool::help() {
  Scratch scratch;
  const auto called = [this] { return vacancies_ > 0 || cancelled(); };
  for (;;) {
    spinBriefly(called);
    std::unique_lock lock(mutex_);
    posted_.wait(lock, called);
    if (cancelled()) return;
    Job& job = *job_;
    vacancies_--;
    working_++;
    lock.unlock();

    work(job, scratch);

    lock.lock();
    if (--working_ == 0) left_.notify_one();
  }
}

void Pool::work(Job& job, Scratch& scratch) {
  try {
    for (size_t index = job.next++; index < job.count && !cancelled(); index = job.next++) {
      scratch.reset();
      job.task(index, scratch);
    }
  } catch (...) {
    job.next = job.count;
    const std::lock_guard lock(mutex_);
    job.failure = std::current_exception();
  }
}

}  // namespace metalkv::cpu
