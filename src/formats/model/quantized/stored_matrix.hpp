// One quantised matrix where it lies in a checkpoint: recognised by its module's tensors, and not yet unpacked.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "formats/io/tensor_folder.hpp"
#include "formats/model/model_spec.hpp"

namespace moiety::formats {

/// A module's tensors: from each leaf, such as "weight", to the full name.
using Leaves = std::map<std::string_view, std::string_view>;

/// What the experts of one projection must have in common.
struct MatrixForm {
  WeightFormat format = WeightFormat::kPlain;
  std::int64_t out = 0;
  std::int64_t in = 0;
  std::int64_t group_size = 0;  // at most `in`
  std::int64_t block_rows = 1;  // at most `out`
  DType scale_dtype = DType::kF32;

  bool operator==(const MatrixForm&) const = default;
};

/// "int4 in groups of 128, with f16 scales"
std::string describe(const MatrixForm& form);

enum class Packing {
  kRows,        // as in `Projection`
  kSignedRows,  // two's complement, and a byte for each code even if it has four bits
  kGptq,        // i32 [in / p, out], for p codes in a word
  kAwq,         // i32 [in, out / 8], with the codes of a word interleaved, and its zero points' too
};

/// Views into the files.
struct StoredMatrix {
  const StoredTensor* source = nullptr;  // of the codes, for messages
  MatrixForm form;
  Packing packing = Packing::kRows;
  StoredView codes;
  StoredView scales;       // as in `Quantization`, for one expert
  StoredView zeros;        // optional, i32 [groups, out / p]; or u8, as in `Quantization`
  StoredView group_index;  // optional, i32 [in]
  ZeroRule zero_rule = ZeroRule::kAsTheyAre;
  std::optional<float> global_scale;
  bool scales_divide = false;
  // Where `codes` and `zeros` hold gate and up together: which rows are this matrix's.
  std::int64_t first_row = 0;
  std::int64_t row_step = 1;
};

/// Whether these are the tensors of a quantised module. It opens no shard.
bool is_quantized(const ModelSpec& model, const Leaves& leaves);

/// Whether this tensor only calibrates activations, or a quantised cache of keys and values. Both stay in 16 bits here.
bool is_calibration(const QuantizationSpec& spec, std::string_view leaf);

/// One expert's matrix of `target`, which `module` holds. Throws if one of `leaves` would not be applied. `in_out`
/// says that the module's weight is a stack of [in, out] matrices.
StoredMatrix find_matrix(TensorFolder& folder, const ModelSpec& model, const Module& module, Leaves leaves,
                         Target target, int expert, bool in_out);
/// The same for the module `name` outside the MoE blocks.
StoredMatrix find_dense_matrix(TensorFolder& folder, const ModelSpec& model, std::string_view name, Leaves leaves,
                               MatrixShape shape);

}  // namespace moiety::formats
