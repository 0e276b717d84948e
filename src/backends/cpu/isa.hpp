// Choosing the kernels at run time.
#pragma once

#include <span>

#include "backends/cpu/kernels/backward_kernels.hpp"

namespace moiety::cpu {

/// Names the widest instruction set that may be used.
inline constexpr const char* kIsaVariable = "MOIETY_CPU_ISA";

struct Isa {
  const char* name;
  const Kernels* kernels;  ///< null if this processor cannot run them
  const BackwardKernels* backward;
};

/// "portable", "avx2", "avx512" and "amx", narrowest first, on every processor. It asks for AMX, after which Linux
/// refuses the whole process any small signal stack.
std::span<const Isa> instruction_sets();
/// The widest that the processor and kIsaVariable allow. Throws if that names none. It calls `with_amx` only if the
/// variable allows AMX.
const Isa& chosen_isa(std::span<const Isa> (&with_amx)() = instruction_sets);

/// Zen 5 reads memory fastest in one long run, prefetched into its first cache. A Xeon and Zen 3 do so in four, into
/// their second.
bool prefers_one_run();

/// Its operands are f32.
const Multiplier& exact_multiplier(const Kernels& kernels, DType weights);
/// Its operands may be rounded to the weights' type.
const Multiplier& fastest_multiplier(const Kernels& kernels, DType weights);

}  // namespace moiety::cpu
