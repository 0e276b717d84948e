// The safetensors file format.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/io/stored_view.hpp"
#include "moiety/detail/dense.hpp"
#include "moiety/tensor.hpp"

namespace moiety::formats {

/// A tensor as a header describes it. Its dtype and its number of axes may be ones that no view can have.
struct StoredTensor {
  const std::filesystem::path* file = nullptr;
  std::string_view name;
  std::string dtype;  // as the file spells it: "BF16", "F8_E4M3"
  std::vector<std::int64_t> shape;
  const File* source = nullptr;
  std::int64_t offset = 0;  // in the file
  std::int64_t bytes = 0;
  /// False in what Python's `inspect` makes of a hub's file: the header, and zeros in place of the values.
  bool has_values = true;

  /// Whether the dtype is f32, f16 or bf16.
  bool is_float() const;
  /// Its dtype and shape, with no address. A scalar has shape [1].
  TensorView outline() const;
  StoredView view() const;
  /// As `view`, and throws unless `is_float`.
  StoredView float_view() const;
  /// Its bytes, whatever its dtype, as u8 of a shape that holds all of them.
  StoredView byte_view(std::initializer_list<std::int64_t> byte_shape) const;
  Tensor read(Device device = {}) const;
  /// Whatever its dtype. Throws if it is of a float type, and would not be finite if it were narrowed to `used_as`.
  detail::RawTensor read_raw(DType used_as) const;
};

/// "BF16", as a header has it.
std::string_view spelling_of(DType dtype);

/// The JSON at the start of a safetensors file, unparsed.
std::string read_header(const File& file);
/// The keys of that JSON. What they describe is not checked.
std::vector<std::string> names_in_header(const File& file);

/// A file whose header has been checked: every tensor lies inside the file, and no two overlap.
class SafetensorsFile {
 public:
  using Tensors = std::map<std::string, StoredTensor, std::less<>>;

  explicit SafetensorsFile(const std::filesystem::path& path);
  /// `file` must outlive it.
  explicit SafetensorsFile(const File& file);
  SafetensorsFile(const SafetensorsFile&) = delete;
  SafetensorsFile& operator=(const SafetensorsFile&) = delete;

  const File& file() const { return file_; }
  const Tensors& tensors() const { return tensors_; }
  /// Null if there is none.
  const StoredTensor* find(std::string_view name) const;
  /// Throws if there is none.
  const StoredTensor& at(std::string_view name) const;

 private:
  void read_tensors();

  std::unique_ptr<File> own_file_;
  const File& file_;
  Tensors tensors_;
};

struct NamedTensor {
  std::string name;
  TensorView tensor;  // on any device, with any strides
};

/// If it fails, a file that was at `path` stays as it was.
void write_safetensors(const std::filesystem::path& path, std::span<const NamedTensor> tensors);

}  // namespace moiety::formats
