// Everything that the kernels include from outside their folder.
//
// An instruction set's file includes this before it switches the compiler's target, and
// kernels/table.h after. A shared inline function that was first seen after the switch would be
// compiled for that target, and the linker might then pick that copy for every caller.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#include "cpu/kernels.h"
#include "cpu/scalar.h"
