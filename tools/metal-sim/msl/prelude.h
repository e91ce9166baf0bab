// The types and functions of <metal_stdlib>, as C++ that runs on the host.
#pragma once
#pragma clang system_header

#include "atomic.h"
#include "entry.h"
#include "functions.h"
#include "groups.h"
#include "matrix.h"
#include "scalar.h"
#include "vector.h"
