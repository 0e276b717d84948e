// Reading and writing files, and errors that name them.
//
// A trainer may save over a checkpoint or an adapter while we read it, and a mix of two saves would load without an
// error. So a load opens its files through one `Folder`, which records each file's size and times, and compares them
// again when the reading is done. The load then has one save, or throws.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "core/text.hpp"

namespace moiety::formats {

/// In quotes, and cut short if it is long.
std::string in_quotes(std::string_view raw);

/// The file is missing, malformed or made for another model.
template <class... Args>
[[noreturn]] void bad_file(const std::filesystem::path& file, fmt::format_string<Args...> cause, Args&&... args) {
  throw Error(ErrorCode::kBadFile, file.string() + ": " + text(cause, std::forward<Args>(args)...));
}

/// The file is valid, but asks for what is not implemented.
template <class... Args>
[[noreturn]] void unsupported(const std::filesystem::path& file, fmt::format_string<Args...> cause, Args&&... args) {
  throw Error(ErrorCode::kUnsupported, file.string() + ": " + text(cause, std::forward<Args>(args)...));
}

/// What to use in place of weights that are not read.
inline constexpr std::string_view kOtherBuilds =
    "Load the original checkpoint with quantize set to int4, or its GPTQ, AWQ or compressed-tensors build";

/// An open file descriptor, or -1.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }

 private:
  int number_;
};

class Folder;

/// A regular file, open for reading. An empty file and a git-lfs pointer are refused. It is never memory-mapped,
/// because a mapped file that someone cuts short kills the process with SIGBUS.
class File {
 public:
  explicit File(const std::filesystem::path& path);
  File(const Folder& folder, const std::string& name);

  const std::filesystem::path& path() const { return path_; }
  std::int64_t size() const { return status_.st_size; }

  /// Any thread may read at any time.
  void read(std::int64_t offset, std::int64_t bytes, void* to) const;
  /// At most `bytes`, where the file ends sooner.
  std::string read(std::int64_t offset, std::int64_t bytes) const;
  /// Throws if it has been written to since it was opened, so that what was read may be a mix of two versions.
  void check_unchanged() const;

 private:
  friend class Folder;
  File(int folder, const std::filesystem::path& name, std::filesystem::path path);

  std::filesystem::path path_;
  Descriptor descriptor_;
  struct stat status_ {};
};

/// One version of a folder's files. They are opened through the folder's descriptor and not by path, so they all come
/// from the same folder even if it is renamed, or a link such as "latest" is pointed at the next save.
class Folder {
 public:
  explicit Folder(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }
  /// Also true of a link that leads nowhere, so that opening it can say so.
  bool has(std::string_view name) const;
  /// Sorted.
  std::vector<std::string> names() const;
  /// For a message about a missing config: which folders within this one have one of `files`. Empty if none has.
  std::string hint_at(std::initializer_list<std::string_view> files) const;

  /// The file stays open, and `check_unchanged` covers it.
  const File& open(std::string_view name);
  /// The device, inode, size and modification time that a file had when it was opened; empty if it has not been.
  std::string version_of(std::string_view name) const;
  /// Call it after reading. It throws if a file was written to, or if the files may belong to two different saves.
  void check_unchanged() const;

 private:
  friend class File;

  std::filesystem::path path_;
  Descriptor descriptor_;
  std::map<std::string, File, std::less<>> files_;
};

/// Afterwards the file holds all of `parts`, or else what it held before.
void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> parts);

}  // namespace moiety::formats
