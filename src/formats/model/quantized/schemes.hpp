// What a checkpoint's config says of its quantisation. Tensors decide each module's format; this gives the conventions.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "formats/io/file.hpp"
#include "formats/io/json.hpp"

namespace moiety::formats {

/// One way in which the config says that some modules are quantised.
struct Scheme {
  int bits = 0;
  std::int64_t group_size = 0;  // 0 for a whole row
  std::int64_t block_rows = 1;
  bool needs_zeros = false;
  bool needs_order = false;

  bool operator==(const Scheme&) const = default;
};

/// How a word of packed zero points was written.
enum class ZeroRule {
  kAsTheyAre,
  kWordLessOnes,   // GPTQ's first format, by GPTQModel: 1 in every field is taken from the whole word
  kFieldsLessOne,  // the same format by others, whose zero points of 0 cannot be recovered
};

struct QuantizationSpec {
  std::string method;  // quant_method; empty for none
  std::string layout;  // the quant_method whose tensors it has, which for AutoRound is another's
  std::filesystem::path file;
  std::string refusal;      // what makes every quantised module unreadable; empty for nothing
  std::string_view advice;  // what to use in its place
  std::vector<Scheme> schemes;
  ZeroRule zero_rule = ZeroRule::kAsTheyAre;
  bool scales_divide = false;  // of FP8

  /// Throws if there is a refusal. `tensor` is of a quantised module.
  void check_readable(std::string_view tensor) const;
};

/// `config` is the quantization_config in the folder's config.json, or null. ModelOpt's side file is read if it is
/// there.
QuantizationSpec read_quantization(const Json& config, Folder& folder);

/// Throws if the folder's weights are only in GGUF files.
void refuse_gguf(const Folder& folder);

}  // namespace moiety::formats
