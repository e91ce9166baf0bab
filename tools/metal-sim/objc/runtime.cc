// Classes, messages, reference counts and autorelease pools.
#include "objc/runtime.h"

#include <unwind.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <span>
#include <vector>

#include "control/control.h"

namespace metalsim {
namespace {

struct Class;

struct Object {
  Class* isa;
};

struct Selector {
  const char* name;
  const char* types;
};

using Implementation = void (*)(Object*, const Selector*);

struct Method {
  Implementation implementation;
  Selector* selector;
  const char* types;
};

struct MethodList {
  MethodList* next;
  int count;
  size_t itemSize;
  Method first;
};

struct Ivar {
  const char* name;
  const char* type;
  int* offset;
  uint32_t size;
  uint32_t flags;  // bits 3 to 8 are the logarithm of the alignment
};

struct IvarList {
  int count;
  size_t itemSize;
  Ivar first;
};

struct Class : Object {
  Class* superclass;
  const char* name;
  long version;
  unsigned long flags;
  long instanceSize;
  IvarList* ivars;
  MethodList* methods;
};

constexpr unsigned long kMetaclass = 1;
constexpr unsigned long kLaidOut = 1UL << 20;
constexpr unsigned long kLiterals = 1UL << 21;

// The sections of one loaded library.
struct Image {
  uint64_t version;
  Selector* selectors;
  Selector* selectorsEnd;
  Class** classes;
  Class** classesEnd;
};

struct Slot {
  void* unused[4];
  Implementation implementation;
};

// Lies just before each object on the heap.
struct alignas(16) Header {
  std::atomic<long> references{1};
};

Header* headerOf(Object* object) { return reinterpret_cast<Header*>(object) - 1; }

bool isPacked(const Object* object) { return (reinterpret_cast<uintptr_t>(object) & 7) != 0; }

bool isCounted(const Object* object) {
  if (object == nullptr || isPacked(object)) return false;
  return isBlock(object) || (object->isa->flags & (kMetaclass | kLiterals)) == 0;
}

Implementation ownMethod(const Class* type, const char* name) {
  for (const MethodList* list = type->methods; list != nullptr; list = list->next) {
    for (const Method& method : std::span(&list->first, list->count)) {
      if (std::strcmp(method.selector->name, name) == 0) return method.implementation;
    }
  }
  return nullptr;
}

Implementation findMethod(const Class* type, const char* name) {
  const Class* owner = type;
  do {
    if (const Implementation found = ownMethod(owner, name)) return found;
    owner = owner->superclass;
  } while (owner != nullptr);
  std::fprintf(stderr, "Metal simulator: %s does not recognize %s\n", type->name, name);
  std::abort();
}

void layOut(Class* type) {
  if ((type->flags & kLaidOut) != 0) return;
  type->flags |= kLaidOut | (std::strcmp(type->name, "NSConstantString") == 0 ? kLiterals : 0);
  long size = 0;
  if (type->superclass != nullptr) {
    layOut(type->superclass);
    size = type->superclass->instanceSize;
    type->isa->superclass = type->superclass->isa;
  }
  if (type->ivars != nullptr) {
    for (const Ivar& ivar : std::span(&type->ivars->first, type->ivars->count)) {
      const long alignment = 1L << ((ivar.flags >> 3) & 63);
      size = (size + alignment - 1) / alignment * alignment;
      *ivar.offset = static_cast<int>(size);
      size += ivar.size;
    }
  }
  type->instanceSize = size;
}

void construct(Object* object, const Class* type) {
  if (type->superclass != nullptr) construct(object, type->superclass);
  if (const Implementation method = ownMethod(type, ".cxx_construct")) method(object, nullptr);
}

long answerForNil() { return 0; }

std::atomic<int64_t> objectCount;

// This thread's autoreleased objects. A null marks the start of each pool.
thread_local std::vector<Object*> pools;

}  // namespace

void* createObject(void* type) {
  auto* isa = static_cast<Class*>(type);
  void* memory = std::calloc(1, sizeof(Header) + isa->instanceSize);
  if (memory == nullptr) return nullptr;
  auto* header = new (memory) Header();
  auto* object = reinterpret_cast<Object*>(header + 1);
  object->isa = isa;
  construct(object, isa);
  countObjects(1);
  return object;
}

void destroyObject(void* pointer) {
  auto* object = static_cast<Object*>(pointer);
  for (const Class* type = object->isa; type != nullptr; type = type->superclass) {
    if (const Implementation method = ownMethod(type, ".cxx_destruct")) method(object, nullptr);
  }
  std::free(headerOf(object));
  countObjects(-1);
}

void countObjects(int64_t change) { objectCount += change; }

int64_t liveObjects() { return objectCount; }

// NOLINTBEGIN(bugprone-reserved-identifier): the compiler calls these by name.
extern "C" {

void __objc_load(Image* image) {
  for (Class* type : std::span(image->classes, image->classesEnd)) {
    if (type != nullptr) layOut(type);
  }
}

Slot* objc_msg_lookup_sender(Object** receiver, const Selector* selector, Object* /*sender*/) {
  thread_local Slot slot;
  if (isPacked(*receiver)) {
    *receiver = static_cast<Object*>(unpackString(reinterpret_cast<uintptr_t>(*receiver)));
  }
  slot.implementation =
      *receiver != nullptr
          ? findMethod((*receiver)->isa, selector->name)
          : reinterpret_cast<Implementation>(reinterpret_cast<void (*)()>(answerForNil));
  return &slot;
}

Implementation objc_msg_lookup_super(Class* const* receiverAndClass, const Selector* selector) {
  return findMethod(receiverAndClass[1], selector->name);
}

Object* objc_retain(Object* object) {
  if (!isCounted(object)) return object;
  if (isBlock(object)) {
    retainBlock(object);
  } else {
    ++headerOf(object)->references;
  }
  return object;
}

void objc_release(Object* object) {
  if (!isCounted(object)) return;
  if (isBlock(object)) {
    releaseBlock(object);
  } else if (--headerOf(object)->references == 0) {
    // -dealloc may retain and release the object again.
    headerOf(object)->references = 1L << 40;
    findMethod(object->isa, "dealloc")(object, nullptr);
  }
}

Object* objc_autorelease(Object* object) {
  if (!isCounted(object)) return object;
  if (pools.empty()) {
    const char* name = isBlock(object) ? "block" : object->isa->name;
    reportViolation(concat("a ", name, " was autoreleased with no pool, and leaks"));
  } else {
    pools.push_back(object);
  }
  return object;
}

void* objc_autoreleasePoolPush() {
  pools.push_back(nullptr);
  return reinterpret_cast<void*>(pools.size());  // NOLINT(performance-no-int-to-ptr)
}

// As on macOS, this also drains the inner pools that an exception left open.
void objc_autoreleasePoolPop(void* token) {
  while (pools.size() >= reinterpret_cast<size_t>(token)) {
    Object* object = pools.back();
    pools.pop_back();
    objc_release(object);
  }
}

// Apple's runtime may skip the pool for a returned object, but does not promise to.
Object* objc_autoreleaseReturnValue(Object* object) { return objc_autorelease(object); }
Object* objc_retainAutoreleasedReturnValue(Object* object) { return objc_retain(object); }
Object* objc_retainAutorelease(Object* object) { return objc_autorelease(objc_retain(object)); }
Object* objc_retainAutoreleaseReturnValue(Object* object) { return objc_retainAutorelease(object); }

void objc_storeStrong(Object** place, Object* object) {
  Object* old = *place;
  *place = objc_retain(object);
  objc_release(old);
}

// The only collection, NSArray, never changes.
void objc_enumerationMutation(Object* /*collection*/) { std::abort(); }

using Personality = _Unwind_Reason_Code(int, _Unwind_Action, uint64_t, _Unwind_Exception*,
                                        _Unwind_Context*);
Personality __gxx_personality_v0;

_Unwind_Reason_Code __gnustep_objcxx_personality_v0(int version, _Unwind_Action actions,
                                                    uint64_t kind, _Unwind_Exception* exception,
                                                    _Unwind_Context* context) {
  return __gxx_personality_v0(version, actions, kind, exception, context);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace metalsim
