// Checks of a backward pass and of the forward that saves for it. They allocate only to throw.
#pragma once

#include <initializer_list>
#include <span>

#include "adapters/pool.hpp"
#include "core/tensor_checks.hpp"
#include "moiety/batch.hpp"
#include "moiety/gradients.hpp"

namespace moiety {

/// That the caller's memory for what a forward saves has the `needed` bytes, is aligned, and lies outside the
/// call's workspace.
void check_saved_memory(Workspace memory, std::size_t needed, std::int64_t tokens, Workspace workspace);
/// The backward reads the input again.
void check_input_survives(const TensorView& input, const TensorView& output);

/// An optional result, which must overlap none of `others`.
void check_result(const char* name, const TensorView& result, Device device, Shape shape,
                  std::initializer_list<const TensorView*> others);
/// That the batch has the tensor `of`, if its gradient is asked for or given.
void check_gradient_has_tensor(const char* name, const TensorView& gradient, bool has, const char* of);
/// Of a checked batch of `Experts`: all results but the adapters'.
void check_results(const Batch& batch, const Gradients& gradients);
/// Against the adapters that the pool holds. The caller holds the layer's `SwapLock`.
void check_adapter_gradients(const AdapterPool::Impl& pool, std::span<const AdapterGradients> adapters);

}  // namespace moiety
