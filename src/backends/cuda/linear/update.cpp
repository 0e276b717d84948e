#include "backends/cuda/linear/update.hpp"

#include <algorithm>

namespace moiety::cuda {

UpdateParams describe_update(const LinearProblem& problem) {
  UpdateParams params{};
  params.faults = problem.faults;
  params.inputs = static_cast<int>(problem.shape.in);
  params.input_pieces = ceil_div(params.inputs, kPieceInputs);
  params.output_count = problem.outputs();
  for (int i = 0, first_piece = 0; i < problem.outputs(); ++i) {
    const auto columns = static_cast<int>(problem.shape.outs[i]);
    params.outputs[i] = {.table = problem.tables[i], .columns = columns, .first_piece = first_piece};
    first_piece += ceil_div(columns, kPieceColumns);
  }
  return params;
}

void describe_tokens(const LinearCall& call, UpdateParams& params) {
  params.slots = call.slots;
  params.first_token = static_cast<int>(call.first);
  params.tokens = static_cast<int>(call.tokens);
}

bool is_packed(const TensorView& rows, DType dtype) {
  return rows.dtype == dtype && rows.strides[1] == 1 && rows.shape[1] % 8 == 0 &&
         (rows.shape[0] == 1 || (rows.strides[0] > 0 && rows.strides[0] % 8 == 0)) &&
         reinterpret_cast<std::uintptr_t>(rows.data) % 16 == 0;
}

UpdateLaunch launch_for(const LinearCall& call, DType dtype, bool packed, int pieces, int blocks) {
  const std::int64_t shares = blocks / (pieces * ceil_div(call.tokens, kWindowTokens));
  return {dtype, packed, pieces, static_cast<int>(std::max<std::int64_t>(shares, 1)), call.stream};
}

}  // namespace moiety::cuda
