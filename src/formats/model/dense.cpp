#include "formats/model/dense.hpp"

#include <algorithm>

#include "formats/io/in_parallel.hpp"
#include "formats/model/quantized/unpack.hpp"
#include "formats/model/stored_layer.hpp"

namespace moiety::formats {
namespace {

// The config does not give these sizes, so the tensors must. Reading the matrix then checks them against each other.
MatrixShape shape_of(TensorFolder& folder, const ModelSpec& model, std::string_view module, const Leaves& leaves) {
  const auto tensor = [&](std::string_view leaf, std::size_t axes) -> const StoredTensor& {
    if (!leaves.contains(leaf)) bad_file(folder.file(), "{} is quantised, but lacks its {}", in_quotes(module), leaf);
    const StoredTensor& found = folder.at(leaves.at(leaf));
    if (found.shape.size() != axes || found.bytes == 0) {
      bad_file(*found.file, "tensor {} must have {} axes, none of them empty", in_quotes(found.name), axes);
    }
    return found;
  };
  if (leaves.contains("qweight")) {
    const std::int64_t rows = tensor("qweight", 2).shape[0];
    const std::int64_t out = tensor("scales", 2).shape[1];
    return {out, model.quantization.layout == "awq" ? rows : rows * (out / tensor("qzeros", 2).shape[1])};
  }
  const StoredTensor& codes = tensor(leaves.contains("weight_packed") ? "weight_packed" : "weight", 2);
  if (codes.dtype != "I32") return {codes.shape[0], codes.shape[1] * (codes.dtype == "U8" ? 2 : 1)};
  const StoredTensor& sizes = tensor("weight_shape", 1);
  std::int64_t in = 0;
  sizes.view().slice(0, sizes.shape[0] - 1, 1).copy_to(TensorView::contiguous(&in, DType::kI64, {}, {1}));
  if (in < 1 || in > 8 * codes.shape[1]) {
    bad_file(*sizes.file, "tensor {} gives {} inputs, which its weights cannot have", in_quotes(sizes.name), in);
  }
  return {codes.shape[0], in};
}

}  // namespace

detail::DenseWeights read_dense_weights(StoredModel& stored, DType dtype, int threads) {
  if (!is_float(dtype)) fail(ErrorCode::kInvalidArgument, "dtype: expected f32, f16 or bf16, got {}", name_of(dtype));
  const ModelSpec& model = stored.spec();
  TensorFolder& tensors = stored.tensors();
  std::map<std::string_view, Leaves> modules;
  for (const auto& entry : tensors.index()) {
    const std::string_view name = entry.first;
    if (stored.is_in_block(name) || is_in_prediction_layers(name, model.layers)) continue;
    const std::size_t leaf = name.rfind('.') + 1;
    modules[name.substr(0, leaf)].emplace(name.substr(leaf), name);
  }

  tensors.open_shards_that_mention("");
  for (const StoredTensor* tensor : tensors.unlisted()) {
    if (is_in_prediction_layers(tensor->name, model.layers)) continue;
    bad_file(*tensor->file, "tensor {} is not in the index", in_quotes(tensor->name));
  }

  detail::DenseWeights weights;
  std::vector<std::pair<StoredMatrix, detail::PackedMatrix*>> matrices;
  for (auto& [prefix, leaves] : modules) {
    std::erase_if(leaves, [&](const auto& leaf) { return is_calibration(model.quantization, leaf.first); });
    const bool quantized = is_quantized(model, leaves);
    for (const auto& [leaf, name] : leaves) {
      if (!quantized || leaf == "bias") weights.plain.emplace(name, tensors.at(name).read_raw(dtype));
    }
    if (!quantized) continue;
    leaves.erase("bias");
    model.quantization.check_readable(leaves.begin()->second);
    const std::string_view module = prefix.substr(0, prefix.size() - 1);
    const MatrixShape shape = shape_of(tensors, model, module, leaves);
    matrices.emplace_back(find_dense_matrix(tensors, model, module, leaves, shape),
                          &weights.packed[text("{}weight", prefix)]);
  }
  in_parallel(std::ssize(matrices), threads, [&](std::int64_t index) {
    const auto& [matrix, packed] = matrices[index];
    packed->projection = unpack_whole(matrix, dtype, packed->storage);
  });
  stored.folder().check_unchanged();
  return weights;
}

}  // namespace moiety::formats

namespace moiety::detail {

RawTensor PackedMatrix::dequantized(int threads) const {
  const Tensor values(projection.dtype(), {}, {projection.out(), projection.in()});
  const Tensor exact = formats::dequantize(projection, threads);
  formats::StoredView(exact.view()).copy_to(values);
  return {std::string(formats::spelling_of(projection.dtype())), {projection.out(), projection.in()}, values};
}

}  // namespace moiety::detail
