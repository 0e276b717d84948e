// The input is a safetensors file.
#include <optional>

#include "formats/io/safetensors.hpp"
#include "harness.hpp"

void moiety::fuzz::fuzz(std::string_view input) {
  write_file("in", input);
  std::optional<formats::SafetensorsFile> file;
  attempt([&] { file.emplace(folder() / "in"); });
  if (!file) return;
  std::size_t bytes = 0;
  for (const auto& entry : file->tensors()) {
    const formats::StoredTensor& tensor = entry.second;
    bytes += tensor.bytes;
    attempt([&] {
      const Tensor copy = tensor.read();
      require(std::string_view(static_cast<const char*>(copy.view().data), copy.bytes()) ==
              input.substr(tensor.offset, tensor.bytes));
    });
  }
  require(bytes <= input.size());
}
