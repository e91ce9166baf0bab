// Keeps buffers wired. macOS unwires memory that has been idle for a second, and the next command
// buffer then waits for all of it.
#pragma once

#include <mutex>

#include "metal/objc.h"

namespace metalkv::mtl {

// Any thread may call it. Where the system has no residency sets, it does nothing.
class Residency {
 public:
  explicit Residency(id<MTLDevice> device);
  Residency(const Residency&) = delete;
  Residency& operator=(const Residency&) = delete;
  ~Residency();

  // The set retains a buffer until it is removed.
  void add(id<MTLBuffer> buffer);
  void remove(id<MTLBuffer> buffer);

 private:
  std::mutex mutex_;  // a set has no lock of its own
  id set_;            // an id<MTLResidencySet>, which older SDKs cannot name
};

}  // namespace metalkv::mtl
