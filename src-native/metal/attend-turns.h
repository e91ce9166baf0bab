// The dispatches around a part of an attention whose keys or values are in another basis.
#pragma once

#include "core/ops.h"
#include "metal/attend-plan.h"
#include "metal/context.h"

namespace metalkv::mtl {

// Leaves the batch's queries in scratch memory, as the part's keys need them.
void encodeTurnOfQueries(Context& context, const AttendOp& part, const Batch& batch);

// Undoes the rotation of the part's values in the batch's results so far.
void encodeTurnOfResults(Context& context, const AttendOp& part, const Batch& batch);

}  // namespace metalkv::mtl
