#include "moiety/detail/dense.hpp"

#include "formats/quantized/unpack.hpp"
#include "formats/stored_layer.hpp"

namespace moiety {
namespace formats {
namespace {

bool is_dense(const ModelSpec& model, std::string_view name) {
  const std::optional<LayerName> place = in_decoder(name);
  if (!place) return !name.starts_with("mtp.");
  return place->layer < model.layers && !(model.is_moe(place->layer) && model.is_block(place->block));
}

// The config does not give these sizes, so the tensors must. Reading the matrix then checks them against each other.
MatrixShape shape_of(TensorFolder& folder, const ModelSpec& model, std::string_view module, const Leaves& leaves) {
  const auto tensor = [&](std::string_view leaf, std::size_t axes) -> const StoredTensor& {
    if (!leaves.contains(leaf)) bad_file(folder.file(), "{} is quantised, but lacks its {}", in_quotes(module), leaf);
    const StoredTensor& found = folder.at(leaves.at(leaf));
    if (found.shape.size() != axes || found.bytes.empty()) {
      bad_file(*found.file, "tensor {} must have {} axes, none of them empty", in_quotes(found.name), axes);
    }
    return found;
  };
  if (leaves.contains("qweight")) {
    const std::int64_t rows = tensor("qweight", 2).shape[0];
    const std::int64_t out = tensor("scales", 2).shape[1];
    return {out, model.quantization.method == "awq" ? rows : rows * (out / tensor("qzeros", 2).shape[1])};
  }
  const StoredTensor& codes = tensor(leaves.contains("weight_packed") ? "weight_packed" : "weight", 2);
  if (codes.dtype != "I32") return {codes.shape[0], codes.shape[1] * (codes.dtype == "U8" ? 2 : 1)};
  const StoredTensor& sizes = tensor("weight_shape", 1);
  std::int64_t in = 0;
  copy(TensorView::contiguous(&in, DType::kI64, {}, {1}), sizes.view().slice(0, sizes.shape[0] - 1, 1));
  if (in < 1 || in > 8 * codes.shape[1]) {
    bad_file(*sizes.file, "tensor {} gives {} inputs, which its weights cannot have", in_quotes(sizes.name), in);
  }
  return {codes.shape[0], in};
}

}  // namespace
}  // namespace formats

detail::DenseWeights detail::read_dense_weights(const std::filesystem::path& folder, DType dtype) {
  using namespace formats;
  if (!is_float(dtype)) fail(ErrorCode::kInvalidArgument, "dtype: expected f32, f16 or bf16, got {}", name_of(dtype));
  const ModelSpec model = read_model_spec(folder);
  TensorFolder tensors(folder, kModelStem);
  std::map<std::string_view, Leaves> modules;
  for (const auto& entry : tensors.index()) {
    const std::string_view name = entry.first;
    const std::size_t leaf = name.rfind('.') + 1;
    if (is_dense(model, name)) modules[name.substr(0, leaf)].emplace(name.substr(leaf), name);
  }

  DenseWeights weights;
  for (auto& [prefix, leaves] : modules) {
    // These calibrate a quantised cache of keys and values.
    std::erase_if(leaves, [](const auto& leaf) { return leaf.first == "k_scale" || leaf.first == "v_scale"; });
    const bool quantized = is_quantized(model, leaves);
    for (const auto& [leaf, name] : leaves) {
      if (!quantized || leaf == "bias") weights.files.emplace(name, tensors.at(name).file->lexically_relative(folder));
    }
    if (!quantized) continue;
    leaves.erase("bias");
    const std::string_view module = prefix.substr(0, prefix.size() - 1);
    const MatrixShape shape = shape_of(tensors, model, module, leaves);
    const Tensor values(dtype, {}, {shape.out, shape.in});
    copy(values, dequantize(find_dense_matrix(tensors, model, module, leaves, shape)));
    weights.dequantized.emplace(text("{}weight", prefix), values);
  }
  return weights;
}

}  // namespace moiety
