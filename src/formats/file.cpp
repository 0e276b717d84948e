#include "formats/file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

namespace moiety::formats {
namespace {

namespace fs = std::filesystem;

class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags) : number_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }

 private:
  int number_;
};

std::string system_cause() { return std::generic_category().message(errno); }

// The length of the printable character that starts `raw`, or 0 if there is none.
std::size_t character_bytes(std::string_view raw) {
  const auto byte = [&](std::size_t at) { return at < raw.size() ? static_cast<unsigned char>(raw[at]) : 0; };
  const int lead = byte(0);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7F ? 1 : 0;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const int least_second = lead == 0xC2 || lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const int greatest_second = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  if (byte(1) < least_second || byte(1) > greatest_second) return 0;
  const std::size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  for (std::size_t at = 2; at < length; ++at) {
    if ((byte(at) & 0xC0) != 0x80) return 0;
  }
  return length;
}

bool write_all(const Descriptor& file, std::span<const std::string_view> parts) {
  for (std::string_view part : parts) {
    while (!part.empty()) {
      const ssize_t written = write(file.number(), part.data(), part.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) part.remove_prefix(written);
    }
  }
  return true;
}

}  // namespace

std::string printable(std::string_view raw) {
  std::string result;
  while (!raw.empty()) {
    const std::size_t length = character_bytes(raw);
    result += length > 0 ? std::string(raw.substr(0, length)) : text("\\x{:02x}", static_cast<unsigned char>(raw[0]));
    raw.remove_prefix(length > 0 ? length : 1);
  }
  return result;
}

std::string in_quotes(std::string_view raw) {
  constexpr std::size_t kShown = 200;
  return fmt::format("'{}{}'", printable(raw.substr(0, kShown)), raw.size() > kShown ? "..." : "");
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

void require_folder(const fs::path& folder) {
  struct stat status {};
  if (stat(folder.c_str(), &status) != 0) bad_file(folder, "cannot open the folder: {}", system_cause());
  if (!S_ISDIR(status.st_mode)) bad_file(folder, "is not a folder; give the folder that holds it");
}

MappedFile::MappedFile(const fs::path& path) {
  const Descriptor file(path, O_RDONLY | O_NONBLOCK);  // opening a pipe would otherwise wait for a writer
  struct stat status {};
  if (!file.is_open() || fstat(file.number(), &status) != 0) {
    if (errno != ENOENT) bad_file(path, "cannot open: {}", system_cause());
    bad_file(path, "{}", is_present(path) ? "is a link to a missing file" : "no such file");
  }
  if (!S_ISREG(status.st_mode)) bad_file(path, "is {}", S_ISDIR(status.st_mode) ? "a folder" : "not a regular file");
  if (status.st_size == 0) bad_file(path, "is empty (truncated?)");
  size_ = status.st_size;
  void* memory = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (memory == MAP_FAILED) bad_file(path, "cannot map: {}", system_cause());
  memory_.reset(static_cast<char*>(memory), [size = size_](char* start) { munmap(start, size); });
  if (bytes().starts_with("version https://git-lfs")) {
    bad_file(path, "is a git-lfs pointer, not the file itself; run `git lfs pull`");
  }
}

void MappedFile::evict() const { madvise(memory_.get(), size_, MADV_DONTNEED); }

void write_atomically(const fs::path& path, std::span<const std::string_view> parts) {
  struct stat old {};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {  // a device or a pipe is written to, never replaced
    const Descriptor file(path, O_WRONLY);
    if (!file.is_open() || !write_all(file, parts)) bad_file(path, "cannot write: {}", system_cause());
    return;
  }
  if (exists && access(path.c_str(), W_OK) != 0) bad_file(path, "cannot write: {}", system_cause());
  std::error_code unresolved;
  fs::path target = fs::canonical(path, unresolved);  // a link keeps pointing at the file
  if (unresolved) target = path;
  const fs::path draft = target.parent_path() / text(".moiety-{}-{:x}.tmp", getpid(), std::random_device()());
  const Descriptor file(draft, O_WRONLY | O_CREAT | O_EXCL);
  if (!file.is_open()) bad_file(path, "cannot write: {}", system_cause());
  if (exists) fchmod(file.number(), old.st_mode & 0777);
  if (!write_all(file, parts) || fsync(file.number()) != 0 || rename(draft.c_str(), target.c_str()) != 0) {
    const std::string cause = system_cause();
    unlink(draft.c_str());
    bad_file(path, "cannot write: {}", cause);
  }
}

}  // namespace moiety::formats
