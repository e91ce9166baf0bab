// The parts of the Objective-C runtime that its files share. The layouts are those that clang emits
// for -fobjc-runtime=gnustep-2.0. There are no categories, weak references or exceptions.
#pragma once

#include <cstdint>

namespace metalsim {

// An instance of `type` with one reference, its instance variables constructed.
void* createObject(void* type);
void destroyObject(void* object);

// The object for a short string literal, which clang packs into the pointer itself.
void* unpackString(uintptr_t bits);

void countObjects(int64_t change);

bool isBlock(const void* object);
void retainBlock(void* block);
void releaseBlock(void* block);

}  // namespace metalsim
