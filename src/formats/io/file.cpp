#include "formats/io/file.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <random>
#include <system_error>
#include <thread>

namespace moiety::formats {
namespace {

namespace fs = std::filesystem;
using std::chrono::nanoseconds;

// A file is read only once it has been left alone for this long. The kernel stamps files by a coarse clock, so a write
// within the same tick as the one before would leave the times unchanged, and go unnoticed. This is more than a tick.
// It also gives a trainer that has just saved one file the time to begin the next.
constexpr std::chrono::milliseconds kQuietTime(20);

std::string system_cause() { return std::generic_category().message(errno); }

nanoseconds time_of(const timespec& time) { return std::chrono::seconds(time.tv_sec) + nanoseconds(time.tv_nsec); }

// The modification time is not enough, since `cp -p` and rsync set it back after they write. The change time cannot be
// set back. But it also moves when another file is renamed over this one, which leaves the contents that we have open
// intact. That case shows in the count of links, and is let through.
bool is_same_version(const struct stat& before, const struct stat& now) {
  return before.st_dev == now.st_dev && before.st_ino == now.st_ino && before.st_size == now.st_size &&
         time_of(before.st_mtim) == time_of(now.st_mtim) &&
         (time_of(before.st_ctim) == time_of(now.st_ctim) || before.st_nlink != now.st_nlink);
}

[[noreturn]] void changed(const fs::path& file) {
  bad_file(file, "it changed while it was being read; load it again once it has been saved");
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

std::string in_quotes(std::string_view raw) {
  constexpr std::size_t kShown = 200;
  return text("'{}{}'", raw.substr(0, kShown), raw.size() > kShown ? "..." : "");
}

Descriptor::~Descriptor() {
  if (is_open()) close(number_);
}

File::File(const fs::path& path) : File(AT_FDCWD, path, path) {}
File::File(const Folder& folder, const std::string& name) : File(folder.descriptor_.number(), name, folder / name) {}

// Without O_NONBLOCK, opening a pipe would wait for a writer.
File::File(int folder, const fs::path& name, fs::path path)
    : path_(std::move(path)), descriptor_(openat(folder, name.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  if (!descriptor_.is_open() || fstat(descriptor_.number(), &status_) != 0) {
    if (errno != ENOENT) bad_file(path_, "cannot open: {}", system_cause());
    const bool is_link = fstatat(folder, name.c_str(), &status_, AT_SYMLINK_NOFOLLOW) == 0 && S_ISLNK(status_.st_mode);
    bad_file(path_, "{}", is_link ? "is a link to a missing file" : "no such file");
  }
  if (!S_ISREG(status_.st_mode)) bad_file(path_, "is {}", S_ISDIR(status_.st_mode) ? "a folder" : "not a regular file");
  if (size() == 0) bad_file(path_, "is empty (truncated?)");
  constexpr std::string_view kPointer = "version https://git-lfs";
  if (read(0, kPointer.size()) == kPointer) {
    bad_file(path_, "is a git-lfs pointer, not the file itself; run `git lfs pull`");
  }
}

void File::read(std::int64_t offset, std::int64_t bytes, void* to) const {
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_.number(), static_cast<char*>(to) + done, bytes - done, offset + done);
    if (count == 0) changed(path_);
    if (count < 0 && errno != EINTR) bad_file(path_, "cannot read: {}", system_cause());
    done += std::max<ssize_t>(count, 0);
  }
}

std::string File::read(std::int64_t offset, std::int64_t bytes) const {
  std::string result(std::min(bytes, size() - offset), '\0');
  read(offset, std::ssize(result), result.data());
  return result;
}

void File::check_unchanged() const {
  struct stat now {};
  if (fstat(descriptor_.number(), &now) != 0 || !is_same_version(status_, now)) changed(path_);
}

Folder::Folder(fs::path path)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC)) {
  if (descriptor_.is_open()) return;
  if (path_.extension() == ".gguf") unsupported(path_, "GGUF files are not supported. {}", kOtherBuilds);
  if (errno == ENOTDIR) bad_file(path_, "is not a folder; give the folder that holds it");
  bad_file(path_, "cannot open the folder: {}", system_cause());
}

bool Folder::has(std::string_view name) const {
  struct stat status {};
  return fstatat(descriptor_.number(), std::string(name).c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0;
}

std::vector<std::string> Folder::names() const {
  dirent** entries = nullptr;
  const int count = scandirat(descriptor_.number(), ".", &entries, nullptr, nullptr);
  if (count < 0) bad_file(path_, "cannot list the folder: {}", system_cause());
  std::vector<std::string> names;
  for (dirent* entry : std::span(entries, count)) {
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
    std::free(entry);
  }
  std::free(static_cast<void*>(entries));
  std::ranges::sort(names);
  return names;
}

// Trainers save into checkpoint-500 and the like, and PEFT into a folder for each adapter's name.
std::string Folder::hint_at(std::initializer_list<std::string_view> files) const {
  constexpr std::size_t kShown = 3;
  std::vector<std::string> found = names();
  std::erase_if(found, [&](const std::string& name) {
    return std::ranges::none_of(files, [&](std::string_view file) { return has(text("{}/{}", name, file)); });
  });
  if (found.empty()) return "";
  std::ranges::stable_sort(found, {}, &std::string::size);  // so that the latest steps come last
  std::string list;
  for (const std::string& name : std::span(found).last(std::min(kShown, found.size()))) {
    list += text("{}{}", list.empty() ? "" : ", ", (path_ / name).string());
  }
  return text("; give the folder that has it: {}{}", found.size() > kShown ? "..., " : "", list);
}

const File& Folder::open(std::string_view name) {
  if (name.ends_with("config.json") && !has(name))
    bad_file(path_ / name, "no such file{}", hint_at({name, "adapter_config.json"}));
  const std::string key(name);
  const auto [place, is_new] = files_.try_emplace(key, *this, key);
  const nanoseconds age = std::chrono::system_clock::now().time_since_epoch() - time_of(place->second.status_.st_mtim);
  // A file server's clock may run ahead of ours and make the age negative. One that is far ahead is not waited for.
  if (is_new && std::chrono::abs(age) < kQuietTime) std::this_thread::sleep_for(kQuietTime - age);
  return place->second;
}

std::string Folder::version_of(std::string_view name) const {
  const auto found = files_.find(name);
  if (found == files_.end()) return "";
  const struct stat& status = found->second.status_;
  return text("{} {} {} {}", status.st_dev, status.st_ino, status.st_size, time_of(status.st_mtim).count());
}

void Folder::check_unchanged() const {
  std::vector<nanoseconds> times;
  for (const auto& [name, file] : files_) times.push_back(time_of(file.status_.st_ctim));
  std::ranges::sort(times, std::greater());
  for (const auto& [name, file] : files_) {
    file.check_unchanged();
    // No open file was written to, but one may have been replaced under its name. A save writes its files one after the
    // other. So if the newest of ours was replaced, the next save has begun, and ours is still whole. If an older one
    // was replaced, we may have opened it just before the save that wrote the newest, and hold a mix of two saves.
    if (times.size() == 1 || time_of(file.status_.st_ctim) > times[1]) continue;
    struct stat named {};
    if (fstatat(descriptor_.number(), name.c_str(), &named, 0) != 0 || !is_same_version(file.status_, named)) {
      changed(file.path());
    }
  }
}

void write_atomically(const fs::path& path, std::span<const std::string_view> parts) {
  struct stat old {};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {  // a device or a pipe is written to, never replaced
    const Descriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (!file.is_open() || !write_all(file, parts)) bad_file(path, "cannot write: {}", system_cause());
    return;
  }
  if (exists && access(path.c_str(), W_OK) != 0) bad_file(path, "cannot write: {}", system_cause());
  std::error_code unresolved;
  fs::path target = fs::canonical(path, unresolved);  // a link keeps pointing at the file
  if (unresolved) target = path;
  const fs::path draft = target.parent_path() / text(".moiety-{}-{:x}.tmp", getpid(), std::random_device()());
  const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file.is_open()) bad_file(path, "cannot write: {}", system_cause());
  if (exists) fchmod(file.number(), old.st_mode & 0777);
  if (!write_all(file, parts) || fsync(file.number()) != 0 || rename(draft.c_str(), target.c_str()) != 0) {
    const std::string cause = system_cause();
    unlink(draft.c_str());
    bad_file(path, "cannot write: {}", cause);
  }
}

}  // namespace moiety::formats
