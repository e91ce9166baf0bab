// The six operations. Each has a `run`, and an `estimate` of the nanoseconds that it takes one
// thread, which decides where it runs and on how many threads. The right magnitude is enough.
#pragma once

#include "core/ops.h"
#include "cpu/kernels.h"
#include "cpu/pool.h"

namespace metalkv::cpu {

constexpr double kBytesPerNanosecond = 16;
constexpr double kProductsPerNanosecond = 40;

struct Context {
  const Kernels& kernels;
  Pool& pool;
  uint32_t threads;    // how many this operation should use
  double nanoseconds;  // its estimate
};

double estimate(const WriteOp& op);
double estimate(const FetchOp& op);
double estimate(const CopyOp& op);
double estimate(const AttendOp& op);
double estimate(const TopKOp& op);
double estimate(const RelocateOp& op);

void run(const WriteOp& op, const Context& context);
void run(const FetchOp& op, const Context& context);
void run(const CopyOp& op, const Context& context);
void run(const AttendOp& op, const Context& context);
void run(const TopKOp& op, const Context& context);
void run(const RelocateOp& op, const Context& context);

}  // namespace metalkv::cpu
