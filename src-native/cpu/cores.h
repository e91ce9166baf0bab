#pragma once

#include <cstdint>

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace metalkv::cpu {

// The number of a Mac's fastest cores; 0 where the system does not tell cores apart. A task on an
// efficiency core would keep all the others waiting.
inline uint32_t performanceCores() {
  uint32_t count = 0;
#ifdef __APPLE__
  size_t size = sizeof count;
  if (sysctlbyname("hw.perflevel0.logicalcpu", &count, &size, nullptr, 0) != 0) return 0;
#endif
  return count;
}

}  // namespace metalkv::cpu
