#include "formats/model/quantized/stored_matrix.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/groups.hpp"
#include "core/weight_reader.hpp"
#include "formats/model/stored_layer.hpp"

namespace moiety::formats {
namespace {

using Shape = std::vector<std::int64_t>;

constexpr std::int64_t kMxGroup = 32;
constexpr std::int64_t kNvGroup = 16;

std::int64_t words_for(std::int64_t codes, int bits) { return ceil_div(codes * bits, 32); }

bool is_all_zeros(const StoredTensor& tensor) {
  return tensor.source->read(tensor.offset, tensor.bytes).find_first_not_of('\0') == std::string::npos;
}

// Reads the tensors of one module. It removes each from `leaves_` as it uses it, and refuses any that are left over,
// since ignoring one could give wrong weights.
class ModuleReader {
 public:
  ModuleReader(TensorFolder& folder, const ModelSpec& model, const Module& module, Leaves leaves)
      : folder_(folder), model_(model), spec_(model.quantization), module_(module), leaves_(std::move(leaves)) {
    const auto [out, in] = *model.shape_of(module);
    form_ = {.out = out, .in = in};
  }

  ModuleReader(TensorFolder& folder, const ModelSpec& model, std::string_view name, Leaves leaves, MatrixShape shape)
      : folder_(folder),
        model_(model),
        spec_(model.quantization),
        module_{Target::kRouter},  // any lone matrix
        label_(in_quotes(name)),
        leaves_(std::move(leaves)) {
    form_ = {.out = shape.out, .in = shape.in};
  }

  StoredMatrix read(Target target, int expert, bool in_out) {
    const std::string_view any_name = leaves_.begin()->second;
    spec_.check_readable(any_name);
    if (module_.is_stack()) {
      if (spec_.layout == "mxfp4" && has("blocks")) {
        read_blocks(expert);
      } else if (spec_.layout == "fp8" && has("scale_inv") && has("weight") && peek("weight").dtype == "I8") {
        read_deepseek_fp4_stack(expert);
      } else if (spec_.layout == "fp8" && has("scale_inv")) {
        read_fp8_stack(expert, in_out);
      } else {
        refuse(any_name, "experts stacked in one tensor");
      }
    } else if (spec_.layout == "gptq") {
      read_gptq();
    } else if (spec_.layout == "awq") {
      read_awq();
    } else if (spec_.layout == "compressed-tensors" && has("weight_packed")) {
      read_compressed();
    } else if (spec_.layout == "compressed-tensors" && has("weight") && peek("weight").dtype == "I8") {
      read_signed_bytes();
    } else if (spec_.layout == "modelopt" && has("weight_scale_2")) {
      read_nvfp4(take("weight"), scalar(take("weight_scale_2")));
    } else if (spec_.layout == "fp8" && has("weight") && peek("weight").dtype == "I8") {
      read_deepseek_fp4();
    } else {
      read_fp8();
    }
    check_leftovers();
    matrix_.scales_divide = spec_.scales_divide;
    if (spec_.scales_divide && form_.scale_dtype != DType::kF32) refuse(any_name, "scales that divide and are not F32");
    if (module_.with_up) keep_half(target);
    return matrix_;
  }

 private:
  [[noreturn]] void refuse(std::string_view name, std::string_view what) const {
    unsupported(folder_.file(), "quantised weights (quant_method {}) with {} are not supported: tensor {}",
                in_quotes(spec_.method), what, in_quotes(name));
  }

  bool has(std::string_view leaf) const { return leaves_.contains(leaf); }

  const StoredTensor& peek(std::string_view leaf) const { return folder_.at(leaves_.find(leaf)->second); }

  const StoredTensor& take(std::string_view leaf) {
    const auto found = leaves_.extract(leaf);
    if (found.empty()) {
      bad_file(folder_.file(), "{} is quantised (quant_method {}), but lacks its {}", label_, in_quotes(spec_.method),
               leaf);
    }
    return folder_.at(found.mapped());
  }

  StoredView view(const StoredTensor& tensor, std::initializer_list<std::string_view> dtypes,
                  const Shape& shape) const {
    check(tensor, dtypes, shape);
    return tensor.view();
  }

  void check(const StoredTensor& tensor, std::initializer_list<std::string_view> dtypes, const Shape& shape) const {
    if (std::ranges::count(dtypes, tensor.dtype) == 0) {
      refuse(tensor.name, text("{} in place of {}", in_quotes(tensor.dtype), *dtypes.begin()));
    }
    if (tensor.shape == shape) return;
    bad_file(*tensor.file, "tensor {} has shape {}, but config.json implies {}", in_quotes(tensor.name),
             sizes_text(tensor.shape), sizes_text(shape));
  }

  template <class T, std::size_t kCount>
  static std::array<T, kCount> values_of(const StoredView& from, DType dtype) {
    std::array<T, kCount> values{};
    from.copy_to(TensorView::contiguous(values.data(), dtype, {}, {kCount}));
    return values;
  }

  float scalar(const StoredTensor& tensor) const {
    const Shape shape = tensor.shape.empty() ? Shape() : Shape{1};
    const float value = values_of<float, 1>(view(tensor, {"F32", "BF16", "F16"}, shape), DType::kF32)[0];
    if (tensor.has_values && !std::isnormal(value))
      bad_file(*tensor.file, "the scale {} is {}", in_quotes(tensor.name), value);
    return value;
  }

  void set_codes(const StoredTensor& tensor, WeightFormat format, Packing packing, const StoredView& codes) {
    matrix_.source = &tensor;
    matrix_.packing = packing;
    matrix_.codes = codes;
    form_.format = format;
  }

  // Scales that are stored as U8 are exponents (E8M0).
  void set_scales(StoredView scales, std::int64_t block_rows, std::int64_t group_size) {
    if (scales.dtype == DType::kU8) scales.dtype = DType::kF8E8M0;
    matrix_.scales = scales;
    form_.scale_dtype = scales.dtype;
    form_.block_rows = std::min(block_rows, form_.out);
    form_.group_size = std::min(group_size, form_.in);
    if (!is_valid_group_size(form_.group_size, form_.in)) {
      refuse(matrix_.source->name, text("groups of {}, which is no multiple of 16,", group_size));
    }
  }

  // The width of a code follows from how many words hold `codes` of them.
  int bits_of(const StoredTensor& tensor, int axis, std::int64_t codes) const {
    for (const Scheme& scheme : spec_.schemes) {
      const bool fits = tensor.shape.size() == 2 && tensor.shape[axis] == words_for(codes, scheme.bits);
      if (fits && (scheme.bits == 4 || scheme.bits == 8)) return scheme.bits;
    }
    for (const Scheme& scheme : spec_.schemes) {
      if (scheme.bits != 4 && scheme.bits != 8) refuse(tensor.name, text("{} bits", scheme.bits));
    }
    if (spec_.schemes.empty()) bad_file(spec_.file, "it gives no scheme for tensor {}", in_quotes(tensor.name));
    return spec_.schemes.front().bits;  // which the check of the shape then reports
  }

  Scheme clipped(Scheme scheme) const {
    scheme.block_rows = std::min(scheme.block_rows, form_.out);
    if (scheme.group_size == 0 || scheme.group_size > form_.in) scheme.group_size = form_.in;
    return scheme;
  }

  // Whether a clipped scheme gives the scales this shape.
  bool fits(const Scheme& scheme, std::int64_t rows, std::int64_t columns) const {
    return rows == ceil_div(form_.out, scheme.block_rows) && columns == ceil_div(form_.in, scheme.group_size);
  }

  // Finds the size of the groups or blocks that share a scale. The shape of the scales does not give it, because the
  // last group may be partial, so one of the config's schemes must fit that shape. If several do, the result needs
  // zero points or an order only if all of them do.
  Scheme read_grid(const StoredTensor& tensor, const StoredView& scales, int bits) {
    std::optional<Scheme> found;
    for (Scheme scheme : spec_.schemes) {
      scheme = clipped(scheme);
      if (scheme.bits != bits || !fits(scheme, scales.shape[0], scales.shape[1])) continue;
      if (found && (found->group_size != scheme.group_size || found->block_rows != scheme.block_rows)) {
        refuse(tensor.name, "scales that fit two of the config's schemes");
      }
      scheme.needs_zeros &= !found || found->needs_zeros;
      scheme.needs_order &= !found || found->needs_order;
      found = scheme;
    }
    if (!found && scales.shape[1] == 1 && (scales.shape[0] == 1 || scales.shape[0] == form_.out)) {
      found = Scheme{.group_size = form_.in, .block_rows = form_.out / scales.shape[0]};
    }
    if (!found) {
      bad_file(*tensor.file, "tensor {} has shape {}, which fits no group or block size in {} for a [{}, {}] matrix",
               in_quotes(tensor.name), sizes_text(tensor.shape), spec_.file.filename().string(), form_.out, form_.in);
    }
    set_scales(scales, found->block_rows, found->group_size);
    return *found;
  }

  // The scales are [out, groups], or [groups, out] if `transposed`.
  Scheme read_integer_scales(const StoredTensor& tensor, int bits, bool transposed) {
    const std::int64_t groups = tensor.shape.size() == 2 ? tensor.shape[transposed ? 0 : 1] : 1;
    const StoredView scales =
        view(tensor, {"F16", "BF16", "F32"}, transposed ? Shape{groups, form_.out} : Shape{form_.out, groups});
    return read_grid(tensor, transposed ? scales.transpose(0, 1) : scales, bits);
  }

  void read_order(std::string_view leaf, const Scheme& scheme) {
    const bool matters = scheme.needs_order && groups() > 1;
    if (has(leaf) || matters) matrix_.group_index = view(take(leaf), {"I32", "I64"}, {form_.in});
  }

  std::int64_t groups() const { return matrix_.scales.shape[1]; }
  static WeightFormat integers(int bits) { return bits == 4 ? WeightFormat::kInt4 : WeightFormat::kInt8; }

  void read_gptq() {
    const StoredTensor& codes = take("qweight");
    const int bits = bits_of(codes, 0, form_.in);
    set_codes(codes, integers(bits), Packing::kGptq, view(codes, {"I32"}, {words_for(form_.in, bits), form_.out}));
    read_order("g_idx", read_integer_scales(take("scales"), bits, true));
    matrix_.zeros = view(take("qzeros"), {"I32"}, {groups(), words_for(form_.out, bits)});
    matrix_.zero_rule = spec_.zero_rule;
  }

  void read_awq() {
    const StoredTensor& codes = take("qweight");
    set_codes(codes, WeightFormat::kInt4, Packing::kAwq, view(codes, {"I32"}, {form_.in, words_for(form_.out, 4)}));
    read_integer_scales(take("scales"), 4, true);
    matrix_.zeros = view(take("qzeros"), {"I32"}, {groups(), words_for(form_.out, 4)});
  }

  void read_compressed() {
    const StoredTensor& codes = take("weight_packed");
    if (codes.dtype != "U8") return read_compressed_integers(codes);
    if (has("weight_global_scale")) return read_nvfp4(codes, 1 / scalar(take("weight_global_scale")));
    read_fp4(codes, kMxGroup, {"U8", "F8_E8M0"});
  }

  void read_compressed_integers(const StoredTensor& codes) {
    const int bits = bits_of(codes, 1, form_.in);
    const std::int64_t words = words_for(form_.in, bits);
    // Little-endian words of codes are rows of bytes already.
    check(codes, {"I32"}, {form_.out, words});
    const StoredView bytes = codes.byte_view({form_.out, 4 * words});
    set_codes(codes, integers(bits), Packing::kRows, bytes.slice(1, 0, stored_columns(integers(bits), form_.in)));
    const Scheme scheme = read_integer_scales(take("weight_scale"), bits, false);
    read_order("weight_g_idx", scheme);
    if (has("weight_zero_point") || scheme.needs_zeros) {
      matrix_.zeros = view(take("weight_zero_point"), {"I32"}, {words_for(form_.out, bits), groups()}).transpose(0, 1);
    }
    if (!has("weight_shape")) return;
    const StoredTensor& shape = take("weight_shape");
    const auto [out, in] = values_of<std::int64_t, 2>(view(shape, {"I64", "I32"}, {2}), DType::kI64);
    if (shape.has_values && (out != form_.out || in != form_.in)) {
      bad_file(*shape.file, "tensor {} says [{}, {}], but config.json implies [{}, {}]", in_quotes(shape.name), out, in,
               form_.out, form_.in);
    }
  }

  void read_fp4(const StoredTensor& codes, std::int64_t group_size, std::initializer_list<std::string_view> dtypes) {
    set_codes(codes, WeightFormat::kFp4, Packing::kRows, view(codes, {"U8"}, {form_.out, ceil_div(form_.in, 2)}));
    set_scales(view(take("weight_scale"), dtypes, {form_.out, ceil_div(form_.in, group_size)}), 1, group_size);
  }

  void read_nvfp4(const StoredTensor& codes, float global_scale) {
    read_fp4(codes, kNvGroup, {"F8_E4M3"});
    matrix_.global_scale = global_scale;
  }

  // gpt-oss's MXFP4. Its blocks are [E, out, in], although the same family's plain experts are [E, in, out].
  void read_blocks(int expert) {
    const StoredTensor& codes = take("blocks");
    const std::int64_t blocks = ceil_div(form_.in, kMxGroup);
    check(codes, {"U8"}, {model_.experts, form_.out, blocks, kMxGroup / 2});
    const StoredView bytes = codes.byte_view({model_.experts, form_.out, blocks * kMxGroup / 2}).select(0, expert);
    set_codes(codes, WeightFormat::kFp4, Packing::kRows, bytes.slice(1, 0, ceil_div(form_.in, 2)));
    set_scales(view(take("scales"), {"U8", "F8_E8M0"}, {model_.experts, form_.out, blocks}).select(0, expert), 1,
               kMxGroup);
  }

  void read_signed_bytes() {
    const StoredTensor& codes = take("weight");
    check(codes, {"I8"}, {form_.out, form_.in});
    // W4A8 and W4AFP8 may give a whole byte to a code of four bits.
    const StoredTensor& scales = take("weight_scale");
    const auto fits_with = [&](int bits) {
      return std::ranges::any_of(spec_.schemes, [&](const Scheme& scheme) {
        return scheme.bits == bits && scales.shape.size() == 2 &&
               fits(clipped(scheme), scales.shape[0], scales.shape[1]);
      });
    };
    const int bits = fits_with(4) && !fits_with(8) ? 4 : 8;
    set_codes(codes, integers(bits), Packing::kSignedRows, codes.byte_view({form_.out, form_.in}));
    const Scheme scheme = read_byte_scales(scales, bits);
    if (scheme.needs_zeros) refuse(codes.name, "asymmetric integers that are not packed");
    read_order("weight_g_idx", scheme);
  }

  // All of these multiply, even weight_scale_inv, unless the config says that they divide.
  const StoredTensor& take_fp8_scales() {
    return take(has("weight_scale_inv") ? "weight_scale_inv" : has("scale") ? "scale" : "weight_scale");
  }

  // DeepSeek V4's routed experts are MXFP4 in signed bytes, under quant_method fp8.
  void read_deepseek_fp4() {
    const StoredTensor& codes = take("weight");
    const std::int64_t bytes = ceil_div(form_.in, 2);
    check(codes, {"I8"}, {form_.out, bytes});
    set_codes(codes, WeightFormat::kFp4, Packing::kRows, codes.byte_view({form_.out, bytes}));
    set_scales(view_scales(take_fp8_scales(), {form_.out, ceil_div(form_.in, kMxGroup)}), 1, kMxGroup);
  }

  // The same as transformers saves it, with all experts in one tensor.
  void read_deepseek_fp4_stack(int expert) {
    const StoredTensor& codes = take("weight");
    const std::int64_t bytes = ceil_div(form_.in, 2);
    check(codes, {"I8"}, {model_.experts, form_.out, bytes});
    set_codes(codes, WeightFormat::kFp4, Packing::kRows,
              codes.byte_view({model_.experts, form_.out, bytes}).select(0, expert));
    const Shape shape{model_.experts, form_.out, ceil_div(form_.in, kMxGroup)};
    set_scales(view_scales(take("scale_inv"), shape).select(0, expert), 1, kMxGroup);
  }

  void read_fp8() {
    const StoredTensor& codes = take("weight");
    set_codes(codes, WeightFormat::kFp8, Packing::kRows, view(codes, {"F8_E4M3"}, {form_.out, form_.in}));
    if (read_byte_scales(take_fp8_scales(), 8).needs_zeros) {
      refuse(codes.name, "asymmetric 8-bit floats");
    }
  }

  // All experts in one FP8 tensor. The scales have their axes in the same order as the weights.
  void read_fp8_stack(int expert, bool in_out) {
    const auto own = [&](const StoredView& stack) { return stack.select(0, expert).transpose(0, in_out ? 1 : 0); };
    const StoredTensor& codes = take("weight");
    const Shape shape{model_.experts, in_out ? form_.in : form_.out, in_out ? form_.out : form_.in};
    set_codes(codes, WeightFormat::kFp8, Packing::kRows, own(view(codes, {"F8_E4M3"}, shape)));
    const StoredTensor& scales = take("scale_inv");
    if (scales.shape.size() != 3) refuse(scales.name, text("stacked scales of {} axes", scales.shape.size()));
    read_grid(scales, own(view_scales(scales, {model_.experts, scales.shape[1], scales.shape[2]})), 8);
  }

  StoredView view_scales(const StoredTensor& tensor, const Shape& shape) const {
    return view(tensor, {"F32", "BF16", "F16", "F8_E8M0", "U8"}, shape);
  }

  // Reads the scales of codes that have a byte each, which may be one for each matrix, row, group or block.
  Scheme read_byte_scales(const StoredTensor& tensor, int bits) {
    if (tensor.shape.size() > 2) refuse(tensor.name, text("scales of {} axes", tensor.shape.size()));
    const StoredView scales = view_scales(tensor, tensor.shape);
    return read_grid(tensor, scales.ndim == 1 ? scales.repeat(1) : scales, bits);
  }

  void check_leftovers() const {
    for (const auto& [leaf, name] : leaves_) {
      if (is_calibration(spec_, leaf)) continue;
      // AutoGPTQ writes a bias of zeros for a module that has none.
      if (leaf == "bias" && is_all_zeros(folder_.at(name))) continue;
      refuse(name, in_quotes(leaf));
    }
  }

  // The module holds gate and up together. This narrows the matrix to the one that `target` names.
  void keep_half(Target target) {
    const bool interleaved = model_.family->fused.interleaved_in_files();
    const std::int64_t half = form_.out / 2;
    if (form_.block_rows < form_.out) {
      if (interleaved ? form_.block_rows > 1 : half % form_.block_rows != 0) {
        refuse(matrix_.source->name, "blocks that span gate and up");
      }
      matrix_.scales = half_of(matrix_.scales, target, interleaved);
    }
    matrix_.first_row = target == Target::kGate ? 0 : interleaved ? 1 : half;
    matrix_.row_step = interleaved ? 2 : 1;
    form_.out = half;
    form_.block_rows = std::min(form_.block_rows, half);
  }

  TensorFolder& folder_;
  const ModelSpec& model_;
  const QuantizationSpec& spec_;
  Module module_;
  std::string label_ = describe(module_);
  Leaves leaves_;
  StoredMatrix matrix_;
  MatrixForm& form_ = matrix_.form;
};

}  // namespace

std::string describe(const MatrixForm& form) {
  const std::string grid = form.group_size == form.in && form.block_rows == 1          ? "by row"
                           : form.group_size == form.in && form.block_rows == form.out ? "by matrix"
                           : form.block_rows == 1 ? text("in groups of {}", form.group_size)
                                                  : text("in blocks of {} x {}", form.block_rows, form.group_size);
  return text("{} {}, with {} scales", name_of(form.format), grid, name_of(form.scale_dtype));
}

bool is_quantized(const ModelSpec& model, const Leaves& leaves) {
  constexpr std::string_view kTelling[] = {"qweight",          "weight_packed", "blocks", "weight_scale",
                                           "weight_scale_inv", "scale_inv",     "absmax", "SCB"};
  if (model.quantization.method.empty()) return false;
  // DeepSeek V4's name. Alone, it is a parameter of some norms and routers.
  if (leaves.contains("scale") && leaves.contains("weight") && model.quantization.layout == "fp8") return true;
  return std::ranges::any_of(kTelling, [&](std::string_view leaf) { return leaves.contains(leaf); });
}

bool is_calibration(const QuantizationSpec& spec, std::string_view leaf) {
  constexpr std::string_view kAnyones[] = {
      "input_scale",       "input_global_scale", "input_zero_point", "output_scale",
      "output_zero_point", "activation_scale",   "q_scale",          "k_scale",
      "v_scale",           "prob_scale",         "q_zero_point",     "k_zero_point",
      "v_zero_point"};
  // The offsets of ModelOpt's affine cache. Some plain models have true biases of these names.
  if (leaf == "k_bias" || leaf == "v_bias") return spec.method == "modelopt";
  if (spec.method.empty()) return leaf == "k_scale" || leaf == "v_scale";
  return std::ranges::count(kAnyones, leaf) > 0;
}

StoredMatrix find_matrix(TensorFolder& folder, const ModelSpec& model, const Module& module, Leaves leaves,
                         Target target, int expert, bool in_out) {
  return ModuleReader(folder, model, module, std::move(leaves)).read(target, expert, in_out);
}

StoredMatrix find_dense_matrix(TensorFolder& folder, const ModelSpec& model, std::string_view name, Leaves leaves,
                               MatrixShape shape) {
  return ModuleReader(folder, model, name, std::move(leaves), shape).read(Target::kRouter, 0, false);
}

}  // namespace moiety::formats
