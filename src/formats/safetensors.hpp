// The safetensors file format.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/file.hpp"
#include "moiety/tensor.hpp"

namespace moiety::formats {

/// A tensor as a header describes it. Its dtype and its number of axes may be ones that no view can have.
struct StoredTensor {
  const std::filesystem::path* file = nullptr;
  std::string_view name;
  std::string dtype;  // as the file spells it: "BF16", "F8_E4M3"
  std::vector<std::int64_t> shape;
  std::string_view bytes;

  /// Whether the dtype is f32, f16 or bf16.
  bool is_float() const;
  /// In the mapped file: read-only and perhaps unaligned, so only for `moiety::copy` to read. A scalar has shape [1].
  TensorView view() const;
  /// As `view`, and throws unless `is_float`.
  TensorView float_view() const;
  /// An aligned copy.
  Tensor read(Device device = {}) const;
};

/// A mapped file whose header has been checked: every tensor lies inside the file, and no two overlap.
class SafetensorsFile {
 public:
  using Tensors = std::map<std::string, StoredTensor, std::less<>>;

  explicit SafetensorsFile(std::filesystem::path path);
  SafetensorsFile(const SafetensorsFile&) = delete;
  SafetensorsFile& operator=(const SafetensorsFile&) = delete;

  const Tensors& tensors() const { return tensors_; }
  /// Null if there is none.
  const StoredTensor* find(std::string_view name) const;
  /// Throws if there is none.
  const StoredTensor& at(std::string_view name) const;
  /// See MappedFile::evict.
  void evict() const { file_.evict(); }

 private:
  std::filesystem::path path_;
  MappedFile file_;
  Tensors tensors_;
};

struct NamedTensor {
  std::string name;
  TensorView tensor;  // on any device, with any strides
};

/// If it fails, a file that was at `path` stays as it was.
void write_safetensors(const std::filesystem::path& path, std::span<const NamedTensor> tensors);

}  // namespace moiety::formats
