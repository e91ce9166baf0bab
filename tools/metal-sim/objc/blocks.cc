// Blocks and __block variables, as clang's "Block Implementation Specification" lays them out.
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "objc/runtime.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the compiler refers to these by name.
// Only the addresses of the classes matter.
extern "C" {
char _NSConcreteStackBlock;
char _NSConcreteGlobalBlock;
void* objc_retain(void* object);
void objc_release(void* object);
}

namespace metalsim {
namespace {

char heapBlockClass;

constexpr int kHasHelpers = 1 << 25;
constexpr int kVariableOnHeap = 1 << 24;
constexpr int kVariableReferences = 0xffff;

// The kinds of what a block captures.
constexpr int kCapturedBlock = 7;
constexpr int kCapturedVariable = 8;

struct Descriptor {
  size_t reserved;
  size_t size;
  void (*copy)(void* to, void* from);
  void (*dispose)(void* block);
};

struct Block {
  void* isa;
  int flags;
  std::atomic<int> references;
  void* invoke;
  Descriptor* descriptor;
};

struct Variable {
  void* isa;
  Variable* current;
  std::atomic<int> flags;
  int size;
  void (*copy)(void* to, void* from);
  void (*dispose)(void* variable);
};

template <class T>
T* copyToHeap(const T* original, size_t size) {
  void* copy = std::malloc(size);
  if (copy == nullptr) std::abort();
  countObjects(1);
  return static_cast<T*>(std::memcpy(copy, static_cast<const void*>(original), size));
}

void freeCopy(void* copy) {
  std::free(copy);
  countObjects(-1);
}

Variable* retainVariable(Variable* variable) {
  if ((variable->flags & kVariableOnHeap) == 0) {
    Variable* copy = copyToHeap(variable, variable->size);
    variable->current = copy->current = copy;
    copy->flags |= kVariableOnHeap | 1;  // the reference of the scope that declared it
    if ((variable->flags & kHasHelpers) != 0) variable->copy(copy, variable);
    variable = copy;
  }
  ++variable->flags;
  return variable;
}

void releaseVariable(Variable* variable) {
  if ((variable->flags & kVariableOnHeap) == 0) return;
  if ((--variable->flags & kVariableReferences) != 0) return;
  if ((variable->flags & kHasHelpers) != 0) variable->dispose(variable);
  freeCopy(variable);
}

}  // namespace

bool isBlock(const void* object) {
  const void* isa = static_cast<const Block*>(object)->isa;
  return isa == &heapBlockClass || isa == &_NSConcreteStackBlock || isa == &_NSConcreteGlobalBlock;
}

void retainBlock(void* pointer) {
  auto* block = static_cast<Block*>(pointer);
  if (block->isa == &heapBlockClass) ++block->references;
}

void releaseBlock(void* pointer) {
  auto* block = static_cast<Block*>(pointer);
  if (block->isa != &heapBlockClass || --block->references != 0) return;
  if ((block->flags & kHasHelpers) != 0) block->descriptor->dispose(block);
  freeCopy(block);
}

extern "C" {

void* objc_retainBlock(void* pointer) {
  auto* block = static_cast<Block*>(pointer);
  if (block == nullptr || block->isa != &_NSConcreteStackBlock) return objc_retain(block);
  Block* copy = copyToHeap(block, block->descriptor->size);
  copy->isa = &heapBlockClass;
  copy->references = 1;
  if ((block->flags & kHasHelpers) != 0) block->descriptor->copy(copy, block);
  return copy;
}

void _Block_object_assign(void** place, void* value, int kind) {
  if ((kind & kCapturedVariable) != 0) {
    *place = retainVariable(static_cast<Variable*>(value)->current);
  } else {
    *place =
        (kind & kCapturedBlock) == kCapturedBlock ? objc_retainBlock(value) : objc_retain(value);
  }
}

void _Block_object_dispose(void* value, int kind) {
  if ((kind & kCapturedVariable) != 0) {
    releaseVariable(static_cast<Variable*>(value)->current);
  } else {
    objc_release(value);
  }
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace metalsim
