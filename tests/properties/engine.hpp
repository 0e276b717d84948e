// What the properties are checked on: the cpu back end with each instruction set, and each CUDA engine and path.
#pragma once

#include <string>
#include <vector>

#include "backends/cpu/isa.hpp"
#include "backends/cpu/quantized_weights.hpp"
#include "support/rig.hpp"
#include "support/variable.hpp"

namespace moiety::test {

struct Engine {
  std::string backend;
  const cpu::Isa* isa = nullptr;
  std::string shared_kb;  // of a smaller GPU
  std::string path;       // forced

  std::string name() const {
    if (isa != nullptr) return backend + "_" + isa->name;
    return name_in_tests(backend) + (shared_kb.empty() ? "" : "_small") + (path.empty() ? "" : "_" + path);
  }
  bool available() const { return isa == nullptr ? has_gpu() : isa->kernels != nullptr; }

  /// Whether it rounds inputs and intermediate values to the weights' type. Sums are always f32.
  bool rounds_to(DType weights) const {
    if (isa == nullptr) return true;
    return weights == DType::kBF16 && isa->kernels->fastest_bf16.operand_size == size_of(weights);
  }
  /// Whether it multiplies weights of this format by 16-bit integers.
  bool uses_fixed_point(DType weights, WeightFormat format) const {
    return isa != nullptr && cpu::needs_fixed_point(cpu::fastest_multiplier(*isa->kernels, weights), format);
  }
};

inline std::vector<Engine> cpu_engines() {
  std::vector<Engine> engines;
  for (const cpu::Isa& isa : cpu::instruction_sets()) engines.push_back({"cpu", &isa});
  return engines;
}

/// While it lives, the cpu back end uses no wider an instruction set than this.
class IsaCap : ScopedVariable {
 public:
  explicit IsaCap(const char* name) : ScopedVariable(cpu::kIsaVariable, name) {}
  explicit IsaCap(const Engine& engine) : IsaCap(engine.isa == nullptr ? "" : engine.isa->name) {}
};

}  // namespace moiety::test
