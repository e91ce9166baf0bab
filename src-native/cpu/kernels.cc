#include "cpu/kernels.h"

#include <cstdlib>
#include <string>

#include "core/error.h"

namespace metalkv::cpu {

std::vector<const Kernels*> availableKernels() {
  std::vector<const Kernels*> tables{avx512Kernels(), avx2Kernels(), neonKernels(),
                                     portableKernels()};
  std::erase(tables, nullptr);
  return tables;
}

const Kernels& chooseKernels() {
  const char* variable = std::getenv("METAL_KV_CPU_ISA");
  const std::string wanted = variable ? variable : "";
  std::string names;
  for (const Kernels* table : availableKernels()) {
    if (wanted.empty() || wanted == table->name) return *table;
    names += (names.empty() ? "" : ", ") + std::string(table->name);
  }
  throw Error("ERR_UNSUPPORTED",
              "METAL_KV_CPU_ISA is '" + wanted + "', but this processor runs only: " + names);
}

}  // namespace metalkv::cpu
