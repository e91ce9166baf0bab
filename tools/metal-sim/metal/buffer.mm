// A buffer is a private mapping of a file of NaNs, so its pages cost nothing until they are
// written.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "metal/objects.h"

using namespace metalsim;

namespace {

constexpr size_t kPageBytes = size_t{16} << 10;
constexpr size_t kFileBytes = size_t{4} << 20;
// Around each buffer, so that running off one does not land in another.
constexpr size_t kGuardBytes = size_t{1} << 20;
// A NaN as f16 and as bf16, and twice over as f32.
constexpr uint16_t kGarbage = 0x7fff;

int garbageFile() {
  static const int file = [] {
    const int created = memfd_create("metal-sim", MFD_CLOEXEC);
    const std::vector<uint16_t> garbage(kFileBytes / sizeof kGarbage, kGarbage);
    return write(created, garbage.data(), kFileBytes) == kFileBytes ? created : -1;
  }();
  return file;
}

size_t wholePages(size_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

void unmapGarbage(std::byte* data, size_t bytes) {
  munmap(data - kGuardBytes, bytes + 2 * kGuardBytes);
}

std::byte* mapGarbage(size_t bytes) {
  constexpr int kFlags = MAP_PRIVATE | MAP_NORESERVE;
  void* start = mmap(nullptr, bytes + 2 * kGuardBytes, PROT_NONE, kFlags | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  std::byte* data = static_cast<std::byte*>(start) + kGuardBytes;
  for (size_t done = 0; done < bytes; done += kFileBytes) {
    if (mmap(data + done, std::min(kFileBytes, bytes - done), PROT_READ | PROT_WRITE,
             kFlags | MAP_FIXED, garbageFile(), 0) == MAP_FAILED) {
      unmapGarbage(data, bytes);
      return nullptr;
    }
  }
  return data;
}

}  // namespace

@implementation SimBuffer {
  std::byte* _memory;
  NSUInteger _length;
  MTLResourceOptions _options;
  History _history;
  int _holders;  // guarded by the state's lock
}

- (instancetype)initWithLength:(NSUInteger)length options:(MTLResourceOptions)options {
  self = [super init];
  _memory = mapGarbage(wholePages(length));
  if (_memory == nullptr) return nil;
  _length = length;
  _options = options;
  if (self.hazardTrackingMode == MTLHazardTrackingModeUntracked) _history.stopTracking();
  withState([&](State& state) {
    state.counters.buffersAllocated++;
    state.liveBuffers++;
    state.liveBytes += length;
    state.allocatedBytes += wholePages(length);
  });
  return self;
}

- (void)dealloc {
  if (_memory == nullptr) return;
  const NSUInteger length = _length;
  unmapGarbage(_memory, wholePages(length));
  withState([&](State& state) {
    state.liveBuffers--;
    state.liveBytes -= length;
    state.allocatedBytes -= wholePages(length);
  });
}

- (std::byte*)memory {
  return _memory;
}

- (History&)history {
  return _history;
}

- (void)changeHolders:(int)change {
  withState([&](State& state) {
    if (_holders > 0) state.residentBytes -= _length;
    _holders += change;
    if (_holders > 0) state.residentBytes += _length;
  });
}

- (NSUInteger)allocatedSize {
  return wholePages(_length);
}

- (NSUInteger)length {
  return _length;
}

- (void*)contents {
  // Metal's is null for private storage too, though it is declared not to be.
  // NOLINTNEXTLINE(clang-analyzer-nullability.NullReturnedFromNonnull)
  return self.storageMode == MTLStorageModeShared ? _memory : nullptr;
}

- (MTLStorageMode)storageMode {
  return (_options & MTLResourceStorageModePrivate) != 0 ? MTLStorageModePrivate
                                                         : MTLStorageModeShared;
}

- (MTLHazardTrackingMode)hazardTrackingMode {
  const bool untracked = (_options & MTLResourceHazardTrackingModeUntracked) != 0;
  return untracked ? MTLHazardTrackingModeUntracked : MTLHazardTrackingModeTracked;
}

@end
