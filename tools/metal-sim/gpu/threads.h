#pragma once

#include <string>

#include "msl/calls.h"

namespace metalsim {

// Ends the running dispatch with a violation by the running thread. Its stack is abandoned.
[[noreturn]] void failThread(Place place, std::string&& what);

}  // namespace metalsim
