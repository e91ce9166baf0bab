// Runs the threads of a dispatch one at a time.
//
// A thread runs until it ends or has to wait for others. One that ends passes its stack to the
// next, so a kernel without barriers never switches. A SIMD group goes as far as it can before the
// next one starts, and every other dispatch takes threadgroups, SIMD groups and lanes in reverse.
#include "gpu/threads.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "gpu/dispatch.h"
#include "gpu/fiber.h"
#include "gpu/lanes.h"
#include "gpu/matrices.h"
#include "gpu/memory.h"

namespace metalsim {
namespace {

constexpr unsigned kMaxSimdWidth = 64;

enum class Status : uint8_t {
  New,
  AtSimdFunction,
  AtSimdBarrier,
  AtProduct,
  AtMatrixStore,
  AtBarrier,
  Ended
};

struct Thread {
  Status status = Status::New;
  LaneOp op{};
  LaneType type{};
  unsigned operand = 0;  // of a shuffle; the fences of a barrier; whether a product is of halves
  Place place{};
  Fiber* fiber = nullptr;
  LaneValue value{};

  bool waitsWith(const Thread& other) const {
    return status == other.status && place == other.place &&
           (status != Status::AtSimdFunction || op == other.op);
  }

  std::string whereabouts() const {
    return status == Status::Ended ? "has returned" : concat("is at ", place.file, ":", place.line);
  }
};

class Scheduler {
 public:
  std::string run(const Dispatch& dispatch, const Settings& settings, Work& spent) {
    dispatch_ = &dispatch;
    settings_ = &settings;
    spent_ = &spent;
    work_ = peakThreadgroup_ = metalsim_work = {};
    matrices.beginDispatch(settings.matrices);
    reversed_ = !reversed_;
    failure_.clear();
    idleFibers_.clear();
    startedFibers_ = 0;
    width_ = dispatch.simdWidth;
    threadCount_ = dispatch.threadCount();
    scatteredLanes_ = settings.scatteredLanes && threadCount_ % 16 == 0;
    simdgroupCount_ = dispatch.simdgroupCount();
    groupCount_ = dispatch.threadgroupCount();
    groupsBegun_ = 0;
    for (int axis = 0; axis < 3; axis++) {
      invocation_.threads_per_threadgroup[axis] = dispatch.threads[axis];
      invocation_.threadgroups_per_grid[axis] = dispatch.threadgroups[axis];
      invocation_.threads_per_grid[axis] = dispatch.threads[axis] * dispatch.threadgroups[axis];
    }
    invocation_.simdgroups_per_threadgroup = simdgroupCount_;
    invocation_.threads_per_simdgroup = width_;
    beginAccesses(dispatch, settings, invocation_);
    {
      const FlushSubnormals flush;
      beginThreadgroup();
      specialized_ = false;
      resume(host_, nextThread());
    }
    endAccesses();
    withState([&](State& state) {
      KernelCounters& counters = state.counters.kernels[dispatch.kernel->name];
      counters.work.add(work_);
      counters.peakThreadgroup.raiseTo(peakThreadgroup_);
    });
    return failure_;
  }

  Thread& current() { return *current_; }
  unsigned currentLane() const { return order.thread() % Matrices::kLanes; }
  const Dispatch& dispatch() const { return *dispatch_; }

  // Returns once the other threads have caught up.
  void wait(Status status, unsigned operand, Place place) {
    Thread& self = *current_;
    self.status = status;
    self.operand = operand;
    self.place = place;
    resume(*self.fiber, nextThread());
  }

  [[noreturn]] void fail(Place place, std::string&& what) {
    const unsigned* group = invocation_.threadgroup_position_in_grid;
    failure_ =
        concat(place.file, ":", place.line, ": ", std::string(std::move(what)), " (thread ",
               indexOf(*current_), " of threadgroup ", group[0], ",", group[1], ",", group[2], ")");
    Fiber abandoned;
    abandoned.switchTo(host_);
    __builtin_unreachable();
  }

  // The body of every fiber.
  [[noreturn]] void runThreads() {
    if (!std::exchange(specialized_, true)) dispatch_->kernel->specialize();
    for (;;) {
      Thread& self = *current_;
      setPositions(indexOf(self));
      dispatch_->kernel->run(invocation_);
      self.status = Status::Ended;
      Fiber& fiber = *self.fiber;
      idleFibers_.push_back(&fiber);
      resume(fiber, nextThread());
    }
  }

  Matrices matrices;

 private:
  unsigned indexOf(const Thread& thread) const { return &thread - threads_.data(); }

  template <class Index>
  Index inTurn(Index turn, Index count) const {
    return reversed_ ? count - 1 - turn : turn;
  }

  template <class Index>
  static void split(Index index, const std::array<unsigned, 3>& size, unsigned* position) {
    position[0] = index % size[0];
    position[1] = index / size[0] % size[1];
    position[2] = index / size[0] / size[1];
  }

  void setPositions(unsigned index) {
    // Exchanges bits 2 and 3.
    const bool moves = scatteredLanes_ && ((index >> 2 ^ index >> 3) & 1) != 0;
    const unsigned position = moves ? index ^ 12 : index;
    Builtins& at = invocation_;
    split(position, dispatch_->threads, at.thread_position_in_threadgroup);
    for (int axis = 0; axis < 3; axis++) {
      at.thread_position_in_grid[axis] =
          at.threadgroup_position_in_grid[axis] * dispatch_->threads[axis] +
          at.thread_position_in_threadgroup[axis];
    }
    at.thread_index_in_threadgroup = position;
    at.thread_index_in_simdgroup = index % width_;
    at.simdgroup_index_in_threadgroup = simdgroup_;
  }

  // Goes on with `next`, or with the host if there is none.
  void resume(Fiber& from, Thread* next) {
    if (next == nullptr) return from.switchTo(host_);
    if (next->status == Status::New) next->fiber = takeFiber();
    current_ = next;
    order.setThread(indexOf(*next));
    if (next->fiber != &from) from.switchTo(*next->fiber);
  }

  Fiber* takeFiber();

  void beginThreadgroup() {
    split(inTurn(groupsBegun_++, groupCount_), dispatch_->threadgroups,
          invocation_.threadgroup_position_in_grid);
    for (unsigned i = 0; i < threadCount_; i++) threads_[i].status = Status::New;
    order.beginThreadgroup();
    beginSimdgroup(0);
  }

  void endThreadgroup() {
    endThreadgroupAccesses();
    const Work work = std::exchange(metalsim_work, {});
    work_.add(work);
    spent_->add(work);
    peakThreadgroup_.raiseTo(work);
  }

  void beginSimdgroup(unsigned turn) {
    simdgroupTurn_ = turn;
    simdgroup_ = inTurn(turn, simdgroupCount_);
    const unsigned first = simdgroup_ * width_;
    lanes_ = std::span(threads_).subspan(first, std::min(width_, threadCount_ - first));
    laneTurn_ = 0;
  }

  Thread* nextThread() {
    for (;;) {
      while (laneTurn_ < lanes_.size()) {
        Thread& thread = lanes_[inTurn(laneTurn_++, lanes_.size())];
        if (thread.status != Status::Ended) return &thread;
      }
      if (!advance()) return nullptr;
    }
  }

  // Every lane has had its turn. Finds the next lanes to run, if there are any.
  [[gnu::noinline]] bool advance() {
    matrices.endTurns();
    if (releaseLanes()) {
      laneTurn_ = 0;
    } else if (simdgroupTurn_ + 1 < simdgroupCount_) {
      beginSimdgroup(simdgroupTurn_ + 1);
    } else if (releaseThreadgroup()) {
      beginSimdgroup(0);
    } else {
      endThreadgroup();
      if (groupsBegun_ == groupCount_ || settings_->isTooLong(*spent_)) return false;
      beginThreadgroup();
    }
    return true;
  }

  void requireTogether(Thread& first, const Thread& other, const char* what) {
    if (!other.waitsWith(first)) [[unlikely]]
      failApart(first, other, what);
  }

  [[noreturn, gnu::noinline]] void failApart(Thread& first, const Thread& other, const char* what) {
    current_ = &first;
    fail(first.place,
         concat("divergent ", what, ": thread ", indexOf(other), " ", other.whereabouts()));
  }

  bool releaseLanes() {
    const auto first = std::ranges::find_if(lanes_, [](const Thread& lane) {
      return lane.status != Status::AtBarrier && lane.status != Status::Ended;
    });
    if (first == lanes_.end()) return false;
    if (first->status == Status::AtSimdFunction) {
      applySimdFunction(*first);
    } else if (first->status == Status::AtSimdBarrier) {
      for (const Thread& lane : lanes_) requireTogether(*first, lane, "SIMD-group barrier");
      order.simdgroupBarrier(simdgroup_, first->operand);
      metalsim_work.simdBarriers++;
    } else {
      applyMatrixOperation(*first);
    }
    return true;
  }

  void applyMatrixOperation(Thread& first) {
    for (const Thread& lane : lanes_) requireTogether(first, lane, "matrix operation");
    if (lanes_.size() != Matrices::kLanes) {
      fail(first.place, concat("a matrix operation in a SIMD group of ", lanes_.size(), " lanes"));
    }
    first.status == Status::AtProduct ? matrices.multiply(first.operand != 0)
                                      : matrices.store(first.place);
  }

  // Lanes that have returned are inactive, and take no part.
  void applySimdFunction(Thread& first) {
    metalsim_work.simdFunctions++;
    std::array<LaneValue, kMaxSimdWidth> values;
    size_t active = 0;
    for (Thread& lane : lanes_) {
      if (lane.status == Status::Ended) continue;
      requireTogether(first, lane, "SIMD-group function");
      values[active++] = isShuffle(first.op) ? valueReadBy(lane, first) : lane.value;
    }
    if (settings_->brokenSimd) return;
    if (!isShuffle(first.op)) reduceLanes(first.op, first.type, {values.data(), active});
    active = 0;
    for (Thread& lane : lanes_) {
      if (lane.status != Status::Ended) lane.value = values[active++];
    }
  }

  LaneValue valueReadBy(Thread& reader, const Thread& first) {
    if (reader.op != LaneOp::Shuffle && reader.operand != first.operand) {
      current_ = &reader;
      fail(reader.place, concat("a shuffle's operand is ", reader.operand, " here, and ",
                                first.operand, " in thread ", indexOf(first)));
    }
    const unsigned source = sourceLane(reader.op, indexOf(reader) % width_, reader.operand, width_);
    if (source < lanes_.size() && lanes_[source].status != Status::Ended)
      return lanes_[source].value;
    current_ = &reader;
    fail(reader.place, concat("a shuffle reads lane ", source, ", which is not active"));
  }

  bool releaseThreadgroup() {
    const std::span all(threads_.data(), threadCount_);
    const auto first = std::ranges::find(all, Status::AtBarrier, &Thread::status);
    if (first == all.end()) return false;
    for (const Thread& thread : all) requireTogether(*first, thread, "threadgroup barrier");
    order.threadgroupBarrier(first->operand);
    metalsim_work.barriers++;
    return true;
  }

  const Dispatch* dispatch_ = nullptr;
  const Settings* settings_ = nullptr;
  Work* spent_ = nullptr;
  Work work_;
  Work peakThreadgroup_;
  Invocation invocation_{};
  std::string failure_;
  bool scatteredLanes_ = false;
  bool reversed_ = false;
  bool specialized_ = false;
  unsigned width_ = 0;
  unsigned threadCount_ = 0;
  unsigned simdgroupCount_ = 0;
  uint64_t groupCount_ = 0;

  uint64_t groupsBegun_ = 0;
  unsigned simdgroupTurn_ = 0;
  unsigned simdgroup_ = 0;
  size_t laneTurn_ = 0;
  std::span<Thread> lanes_;
  Thread* current_ = nullptr;
  std::array<Thread, kMaxThreads> threads_;

  Fiber host_;
  std::array<Fiber, kMaxThreads> fibers_;
  std::vector<Fiber*> idleFibers_;
  unsigned startedFibers_ = 0;
};

Scheduler* scheduler = nullptr;

Fiber* Scheduler::takeFiber() {
  if (idleFibers_.empty()) {
    fibers_[startedFibers_].start(startedFibers_, [] { scheduler->runThreads(); });
    return &fibers_[startedFibers_++];
  }
  Fiber* fiber = idleFibers_.back();
  idleFibers_.pop_back();
  return fiber;
}

}  // namespace

std::string execute(const Dispatch& dispatch, const Settings& settings, Work& spent) {
  scheduler = &immortal<Scheduler>();
  return scheduler->run(dispatch, settings, spent);
}

void failThread(Place place, std::string&& what) { scheduler->fail(place, std::move(what)); }

void threadgroupBarrier(unsigned fences, Place place) {
  scheduler->wait(Status::AtBarrier, fences, place);
}

void simdgroupBarrier(unsigned fences, Place place) {
  scheduler->wait(Status::AtSimdBarrier, fences, place);
}

LaneValue acrossLanes(LaneOp op, LaneType type, LaneValue value, unsigned operand, Place place) {
  Thread& self = scheduler->current();
  self.op = op;
  self.type = type;
  self.value = value;
  scheduler->wait(Status::AtSimdFunction, operand, place);
  return self.value;
}

ElementPair diagonalMatrix(float value) {
  return scheduler->matrices.diagonal(scheduler->currentLane(), value);
}

ElementPair loadMatrix(const MatrixMemory& memory, Place place) {
  return scheduler->matrices.load(scheduler->currentLane(), memory, place);
}

void storeMatrix(ElementPair elements, const MatrixMemory& memory, Place place) {
  scheduler->matrices.offerStore(scheduler->currentLane(), elements, memory);
  scheduler->wait(Status::AtMatrixStore, 0, place);
}

ElementPair multiplyMatrices(ElementPair a, ElementPair b, ElementPair c, bool inHalves,
                             Place place) {
  const unsigned lane = scheduler->currentLane();
  scheduler->matrices.offerProduct(lane, a, b, c);
  scheduler->wait(Status::AtProduct, inHalves ? 1 : 0, place);
  return scheduler->matrices.product(lane);
}

long functionConstant(unsigned index) {
  const auto& constants = scheduler->dispatch().constants;
  const auto found = constants.find(index);
  return found == constants.end() ? -1 : long{found->second};
}

}  // namespace metalsim
