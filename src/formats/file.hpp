// Reading and writing whole files, and errors that name them.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include "core/text.hpp"

namespace moiety::formats {

/// Makes text from a file safe to show: control characters and broken UTF-8 are escaped.
std::string printable(std::string_view raw);
/// Printable, in quotes, and cut short if it is long.
std::string in_quotes(std::string_view raw);

/// The file is missing, malformed or made for another model.
template <class... Args>
[[noreturn]] void bad_file(const std::filesystem::path& file, fmt::format_string<Args...> cause, Args&&... args) {
  throw Error(ErrorCode::kBadFile, printable(file.string() + ": " + text(cause, std::forward<Args>(args)...)));
}

/// The file is valid, but asks for what is not implemented.
template <class... Args>
[[noreturn]] void unsupported(const std::filesystem::path& file, fmt::format_string<Args...> cause, Args&&... args) {
  throw Error(ErrorCode::kUnsupported, printable(file.string() + ": " + text(cause, std::forward<Args>(args)...)));
}

/// Also true of a link that leads nowhere, so that opening it can say so.
bool is_present(const std::filesystem::path& path);
void require_folder(const std::filesystem::path& folder);

/// A regular file, mapped for reading. An empty file and a git-lfs pointer are refused.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view bytes() const { return {memory_.get(), size_}; }
  /// Takes the pages read so far out of the process's memory. They come back if they are read again.
  void evict() const;

 private:
  std::shared_ptr<char> memory_;
  std::size_t size_ = 0;
};

/// Afterwards the file holds all of `parts`, or else what it held before.
void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> parts);

}  // namespace moiety::formats
