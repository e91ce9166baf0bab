// Attention in float64 over the stored values, straight from its definition.
#pragma once

#include "fixture.h"

namespace metalkv::test {

// Runs the operation, and throws if a result is too far from the plain one: `slack` times 2e-5, or
// times 1e-4 if a plane is quantized, since queries and weights are then rounded.
void expectReference(Fixture& f, const AttendOp& op, double slack = 1);

}  // namespace metalkv::test
