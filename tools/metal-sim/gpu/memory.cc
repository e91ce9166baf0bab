#include "gpu/memory.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "gpu/fiber.h"
#include "gpu/shadow.h"
#include "gpu/threads.h"
#include "gpu/trace.h"

namespace metalsim {

Order order;
Work metalsim_work;

namespace {

constexpr size_t kMaxRegions = 256;
// Between threadgroup variables, so that running off one does not land in the next.
constexpr size_t kGapBytes = 1024;
// Races in device memory are looked for in the first megabyte that a dispatch touches.
constexpr size_t kDevicePages = 1024;

enum class Kind : uint8_t { Private, ReadOnly, Writable, Threadgroup };

struct Region {
  uintptr_t start = 0;
  size_t bytes = 0;
  Kind kind = Kind::Private;
  bool observed = false;  // there is more to do for an access than to check its bounds
  bool isDevice = false;
  const char* name = "";
  Footprint* footprint = nullptr;

  bool holds(uintptr_t address, size_t count) const {
    return address - start < bytes && count <= bytes - (address - start);
  }

  size_t distanceTo(uintptr_t address) const {
    return address < start ? start - address : address - std::min(address, start + bytes);
  }
};

uintptr_t addressOf(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

class Memory {
 public:
  void begin(const Dispatch& dispatch, const Settings& settings, Invocation& invocation) {
    dispatch_ = &dispatch;
    tracing_ = settings.trace;
    corrupting_ = !settings.wrongKernel.empty() && chooses(settings.wrongKernel, dispatch.label());
    if (tracing_) trace_.begin(dispatch);
    std::fill_n(regions_.begin(), regionCount_, Region());
    regionCount_ = 0;
    arenaUsed_ = 0;
    variables_.clear();
    deviceShadow_.clear();
    threadgroupShadow_.clear();
    order.beginDispatch(dispatch.simdWidth);

    add({.start = addressOf(Fiber::stacks().data()), .bytes = Fiber::stacks().size()});
    for (const Binding& binding : dispatch.bindings) {
      const Argument& argument = *binding.argument;
      if (argument.space == Space::Threadgroup) {
        invocation.threadgroup[argument.index] = allocate(argument.name, binding.bytes, 16);
      } else {
        invocation.buffer[argument.index] = binding.data;
        addBuffer(binding);
      }
    }
  }

  void endThreadgroup() {
    if (tracing_) trace_.endThreadgroup();
  }

  void end() {
    for (std::byte* byte : std::exchange(toCorrupt_, {})) *byte ^= std::byte{0x10};
    if (tracing_) trace_.publish();
  }

  void* variable(unsigned ordinal, size_t bytes, size_t alignment) {
    if (ordinal >= variables_.size()) variables_.resize(ordinal + 1);
    void*& address = variables_[ordinal];
    if (address == nullptr) address = allocate("a threadgroup variable", bytes, alignment);
    return address;
  }

  template <bool kStore, bool kAtomic>
  void access(std::byte* pointer, size_t bytes, Site& site) {
    const Region* region = check<kStore, kAtomic>(pointer, bytes, site);
    if (!kStore && tracing_ && region != nullptr && region->isDevice) [[unlikely]] {
      trace_.record(site, order.thread(), pointer, bytes);
    }
  }

  // Which lane moves which element is not specified, so the first lane stands for them all. The
  // trace has two elements for each lane.
  template <bool kStore>
  void accessMatrix(const MatrixMemory& matrix, Place place) {
    const unsigned elementBytes = matrix.ofHalves ? 2 : 4;
    Site& site = matrixSites_[{place.file, place.line}];
    site = {place.file, place.line, elementBytes, site.lastRegion};
    const unsigned running = order.thread();
    const unsigned first = running - running % dispatch_->simdWidth;
    order.setThread(first);
    for (size_t row = 0; row < 8; row++) {
      auto* start = reinterpret_cast<std::byte*>(matrix.start + row * matrix.rowBytes);
      const Region* region = check<kStore, false>(start, size_t{8} * elementBytes, site);
      if (kStore || !tracing_ || region == nullptr || !region->isDevice) continue;
      for (size_t pair = 0; pair < 4; pair++) {
        const size_t bytes = size_t{2} * elementBytes;
        trace_.record(site, first + 4 * row + pair, start + pair * bytes, bytes);
      }
    }
    order.setThread(running);
  }

 private:
  // Gives the access's region, or null if it is to one of the shader's own constants.
  template <bool kStore, bool kAtomic>
  [[gnu::always_inline]] const Region* check(std::byte* pointer, size_t bytes, Site& site) {
    const uintptr_t address = addressOf(pointer);
    if (!regions_[site.lastRegion].holds(address, bytes)) [[unlikely]] {
      if (bytes == 0 || !locate(pointer, bytes, site, kStore)) return nullptr;
    }
    const Region& region = regions_[site.lastRegion];
    if ((address & (site.alignment - 1)) != 0) [[unlikely]] {
      failAccess(site, kStore, address, bytes, region,
                 concat("is not aligned to ", site.alignment));
    }
    Work& work = metalsim_work;
    if (region.isDevice) {
      (kStore ? work.deviceBytesWritten : work.deviceBytesRead) += bytes;
    } else if (region.kind == Kind::Threadgroup) {
      (kStore ? work.threadgroupBytesWritten : work.threadgroupBytesRead) += bytes;
    }
    if (kStore || region.observed) observe<kStore, kAtomic>(pointer, bytes, site, region);
    return &region;
  }

  void add(const Region& region) { regions_.at(regionCount_++) = region; }

  void addBuffer(const Binding& binding) {
    const bool writable = binding.argument->element.writable;
    add({addressOf(binding.data), binding.bytes, writable ? Kind::Writable : Kind::ReadOnly,
         writable || binding.footprint != nullptr, binding.argument->space == Space::Device,
         binding.argument->name, binding.footprint});
  }

  // The result has the alignment that was asked for, and no better.
  void* allocate(const char* name, size_t bytes, size_t alignment) {
    std::byte* start = &arena_.at(arenaUsed_ + alignment);
    arenaUsed_ += (alignment + bytes + 2 * kGapBytes - 1) / kGapBytes * kGapBytes;
    add({addressOf(start), bytes, Kind::Threadgroup, true, false, name});
    return start;
  }

  // Finds the access's region, or returns false if it is to one of the shader's own constants.
  [[gnu::noinline]] bool locate(std::byte* pointer, size_t bytes, Site& site, bool isStore) {
    const uintptr_t address = addressOf(pointer);
    const std::span regions(regions_.data(), regionCount_);
    for (unsigned i = 0; i < regions.size(); i++) {
      site.lastRegion = i;
      if (regions[i].holds(address, bytes)) return true;
    }
    Dl_info library;
    Dl_info shader;
    if (!isStore && dladdr(pointer, &library) != 0 && dladdr(dispatch_->kernel, &shader) != 0 &&
        library.dli_fbase == shader.dli_fbase) {
      return false;
    }
    const Region& nearest =
        *std::ranges::min_element(regions.subspan(regions.size() > 1 ? 1 : 0), {},
                                  [&](const Region& region) { return region.distanceTo(address); });
    failAccess(site, isStore, address, bytes, nearest,
               concat("is out of bounds: it has ", nearest.bytes, " bytes"));
  }

  template <bool kStore, bool kAtomic>
  [[gnu::noinline]] void observe(std::byte* pointer, size_t bytes, Site& site,
                                 const Region& region) {
    if (region.kind == Kind::Private) return;
    if (region.footprint != nullptr) region.footprint->add(pointer, bytes, kStore);
    if (region.kind == Kind::ReadOnly) {
      if (kStore)
        failAccess(site, kStore, addressOf(pointer), bytes, region, "is to read-only memory");
      return;
    }
    if (kStore && corrupting_ && region.isDevice) toCorrupt_.insert(pointer + bytes - 1);
    if (order.isExhausted()) return;

    Shadow& shadow = region.kind == Kind::Threadgroup ? threadgroupShadow_ : deviceShadow_;
    for (uintptr_t address = addressOf(pointer), end = address + bytes; address < end;) {
      const size_t offset = address % ShadowPage::kBytes;
      // The largest power of two up to 16 that fits.
      const size_t count =
          std::bit_floor(std::min({end - address, ShadowPage::kBytes - offset, size_t{16}}));
      if (ShadowPage* page = shadow.pageAt(address)) {
        const Conflict conflict = stampAny<kStore, kAtomic>(*page, offset, count, region.kind);
        if (conflict.what != nullptr) [[unlikely]] {
          failAccess(site, kStore, addressOf(pointer), bytes, region, describe(conflict));
        }
      }
      address += count;
    }
  }

  struct Conflict {
    const char* what = nullptr;
    Stamp other = 0;
  };

  static std::string describe(Conflict conflict) {
    if (conflict.other == 0) return conflict.what;
    return concat(conflict.what, " by thread ", conflict.other & Order::kThreadBits,
                  order.isOfThisThreadgroup(conflict.other) ? "" : " of another threadgroup");
  }

  template <bool kStore, bool kAtomic>
  static Conflict stampAny(ShadowPage& page, size_t offset, size_t count, Kind kind) {
    Stamp* writers = &page.writers[offset];
    Stamp* readers = &page.readers[offset];
    switch (count) {
      case 16:
        return stamp<kStore, kAtomic, 16>(writers, readers, kind);
      case 8:
        return stamp<kStore, kAtomic, 8>(writers, readers, kind);
      case 4:
        return stamp<kStore, kAtomic, 4>(writers, readers, kind);
      case 2:
        return stamp<kStore, kAtomic, 2>(writers, readers, kind);
      default:
        return stamp<kStore, kAtomic, 1>(writers, readers, kind);
    }
  }

  // Checks an access of kCount bytes against the earlier ones, and records it.
  template <bool kStore, bool kAtomic, size_t kCount>
  static Conflict stamp(Stamp* writers, Stamp* readers, Kind kind) {
    if constexpr (kCount > 1) {
      const auto differ = [](const Stamp* stamps) {
        return std::memcmp(stamps, stamps + 1, (kCount - 1) * sizeof(Stamp)) != 0;
      };
      if (differ(writers) || differ(readers)) {
        constexpr size_t kHalf = kCount / 2;
        const Conflict first = stamp<kStore, kAtomic, kHalf>(writers, readers, kind);
        if (first.what != nullptr) return first;
        return stamp<kStore, kAtomic, kHalf>(writers + kHalf, readers + kHalf, kind);
      }
    }
    const bool isThreadgroup = kind == Kind::Threadgroup;
    const auto races = [&](Stamp other) {
      if (!order.isOfThisThreadgroup(other) && (isThreadgroup || other == 0)) return false;
      if (kAtomic && (other & Order::kAtomic) != 0) return false;
      return !order.isOfThisThreadgroup(other) ||
             !order.isOrdered(other, isThreadgroup ? kFenceThreadgroup : kFenceDevice);
    };
    const Stamp writer = writers[0];
    const Stamp reader = readers[0];
    const Stamp mine = order.stamp() | (kAtomic ? Order::kAtomic : 0);
    if (races(writer)) return {"races with a store", writer};
    if constexpr (kStore) {
      if (races(reader)) return {"races with a load", reader};
      std::fill_n(writers, kCount, mine);
    } else {
      if (isThreadgroup && !order.isOfThisThreadgroup(writer))
        return {"reads uninitialized memory"};
      // Only one reader is remembered. One that a later store could race with is worth keeping.
      if (!races(reader)) std::fill_n(readers, kCount, mine);
    }
    return {};
  }

  [[noreturn, gnu::noinline]] static void failAccess(const Site& site, bool isStore,
                                                     uintptr_t address, size_t bytes,
                                                     const Region& region,
                                                     const std::string& what) {
    const auto offset = static_cast<intptr_t>(address - region.start);
    failThread({site.file, site.line},
               concat("a ", isStore ? "store" : "load", " of ", bytes, " bytes at offset ", offset,
                      " of ", region.name, " ", what));
  }

  const Dispatch* dispatch_ = nullptr;
  bool tracing_ = false;
  bool corrupting_ = false;
  std::array<Region, kMaxRegions> regions_;
  size_t regionCount_ = 0;

  alignas(
      kGapBytes) std::array<std::byte, kMaxThreadgroupBytes + 2 * kGapBytes * kMaxRegions> arena_{};
  size_t arenaUsed_ = 0;
  std::vector<void*> variables_;

  Shadow deviceShadow_{kDevicePages};
  Shadow threadgroupShadow_{SIZE_MAX};
  std::map<std::pair<const char*, unsigned>, Site> matrixSites_;
  Trace trace_;
  std::set<std::byte*> toCorrupt_;
};

Memory* memory = nullptr;

}  // namespace

void beginAccesses(const Dispatch& dispatch, const Settings& settings, Invocation& invocation) {
  memory = &immortal<Memory>();
  memory->begin(dispatch, settings, invocation);
}

void endThreadgroupAccesses() { memory->endThreadgroup(); }

void endAccesses() { memory->end(); }

void checkMatrixAccess(const MatrixMemory& matrix, Place place, bool isStore) {
  isStore ? memory->accessMatrix<true>(matrix, place) : memory->accessMatrix<false>(matrix, place);
}

void* threadgroupVariable(unsigned ordinal, unsigned long bytes, unsigned long alignment) {
  return memory->variable(ordinal, bytes, alignment);
}

// The calls that compiler/instrument.js inserts.
extern "C" {

void metalsim_load(std::byte* pointer, size_t bytes, Site* site) {
  memory->access<false, false>(pointer, bytes, *site);
}

void metalsim_store(std::byte* pointer, size_t bytes, Site* site) {
  memory->access<true, false>(pointer, bytes, *site);
}

void metalsim_atomic_load(std::byte* pointer, size_t bytes, Site* site) {
  memory->access<false, true>(pointer, bytes, *site);
}

void metalsim_atomic_store(std::byte* pointer, size_t bytes, Site* site) {
  memory->access<true, true>(pointer, bytes, *site);
}

void metalsim_undefined(const char* what, const Site* site) {
  failThread({site->file, site->line}, what);
}

}  // extern "C"

}  // namespace metalsim
