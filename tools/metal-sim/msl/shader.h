// How a compiled shader source describes itself to the simulated Metal.
#pragma once

namespace metalsim {

constexpr unsigned kSlots = 31;  // for buffers, and again for threadgroup memory

template <class T>
struct List {
  const T* items;
  unsigned count;

  const T* begin() const { return items; }
  const T* end() const { return items + count; }
};

// The values of the attributes of the same names.
struct Builtins {
  unsigned thread_position_in_grid[3];
  unsigned thread_position_in_threadgroup[3];
  unsigned threadgroup_position_in_grid[3];
  unsigned threads_per_grid[3];
  unsigned threads_per_threadgroup[3];
  unsigned threadgroups_per_grid[3];
  unsigned thread_index_in_threadgroup;
  unsigned thread_index_in_simdgroup;
  unsigned simdgroup_index_in_threadgroup;
  unsigned simdgroups_per_threadgroup;
  unsigned threads_per_simdgroup;
};

// What a thread starts with.
struct Invocation : Builtins {
  void* buffer[kSlots];
  void* threadgroup[kSlots];
};

enum class Space : unsigned char { Device, Constant, Threadgroup };

struct Element {
  unsigned long bytes;
  unsigned long alignment;
  bool writable;
};

// A kernel's argument that the host binds.
struct Argument {
  const char* name;
  Space space;
  unsigned index;
  Element element;
  int condition;  // the index of the function constant that turns it on, or -1
};

struct FunctionConstant {
  const char* name;
  unsigned index;
  const char* type;
  bool optional;  // the source asks is_function_constant_defined
};

struct Kernel {
  const char* name;
  void (*specialize)();  // gives the function constants that it uses their values
  void (*run)(const Invocation&);
  List<Argument> arguments;
  List<FunctionConstant> constants;
  unsigned long threadgroupBytes;
  unsigned maxThreads;
  bool usesMatrices;
};

struct Shader {
  const char* source;
  List<Kernel> kernels;
};

// From now on newLibraryWithSource accepts this shader's source.
bool registerShader(const Shader* shader);

}  // namespace metalsim
