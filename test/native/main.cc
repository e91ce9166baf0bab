// Runs every test on every instruction set that this processor has, on one thread and on several.
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <vector>

#include "cpu/kernels.h"
#include "fixture.h"

namespace metalkv::test {
namespace {

bool passes(const Test& test, Backend& backend, uint32_t firstSeed, uint32_t thinning) {
  for (uint32_t i = 0; i < test.seeds; i += thinning) {
    try {
      Fixture fixture(backend, firstSeed + i);
      test.body(fixture);
    } catch (const std::exception& error) {
      std::printf("  FAILED: %s (seed %u): %s\n", test.name, firstSeed + i, error.what());
      return false;
    }
  }
  return true;
}

int countFailures(const char* isa, uint32_t threads, uint32_t firstSeed, uint32_t thinning) {
  setenv("METAL_KV_CPU_ISA", isa, 1);
  const std::unique_ptr<Backend> backend = openCpuBackend({.threads = threads});
  int count = 0;
  int failures = 0;
  for (const auto& tests :
       {moveTests(), relocationTests(), attentionTests(), topKTests(), queueTests()}) {
    for (const Test& test : tests) {
      count++;
      failures += passes(test, *backend, firstSeed, thinning) ? 0 : 1;
    }
  }
  std::printf("%s, threads %u: %d of %d tests passed\n", backend->info().name.c_str(), threads,
              count - failures, count);
  std::fflush(stdout);
  return failures;
}

}  // namespace
}  // namespace metalkv::test

// Arguments: the first seed, n to run only every nth seed, and the one instruction set to test.
int main(int argc, char** argv) {
  const uint32_t seed = argc > 1 ? std::strtoul(argv[1], nullptr, 10) : 1;
  const uint32_t thinning = argc > 2 ? std::strtoul(argv[2], nullptr, 10) : 1;
  std::vector<const char*> names;
  for (const auto* kernels : metalkv::cpu::availableKernels()) names.push_back(kernels->name);
  if (argc > 3 && argv[3][0] != '\0') names = {argv[3]};
  int failures = 0;
  for (const char* name : names) {
    for (const uint32_t threads : {1, 3}) {
      failures +=
          metalkv::test::countFailures(name, threads, seed + (threads - 1) * 1000, thinning);
    }
  }
  return failures == 0 ? 0 : 1;
}
