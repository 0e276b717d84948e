#include "harness.hpp"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/threads.hpp"
#include "formats/io/file.hpp"
#include "formats/io/json.hpp"
#include "moiety/inspect.hpp"

namespace moiety::fuzz {

namespace fs = std::filesystem;
using formats::Json;

const fs::path& folder() {
  struct Scratch {
    fs::path path;
    ~Scratch() { fs::remove_all(path); }
  };
  static const Scratch scratch = [] {
    std::string name = fs::temp_directory_path() / "moiety-fuzz-XXXXXX";
    require(mkdtemp(name.data()) != nullptr);
    return Scratch{name};
  }();
  return scratch.path;
}

void write_file(std::string_view name, std::string_view bytes) {
  fs::remove(folder() / name);
  if (bytes.empty()) return;
  std::ofstream(folder() / name, std::ios::binary) << bytes;
  fs::last_write_time(folder() / name, fs::last_write_time(folder() / name) -
                                           std::chrono::hours(1));  // a file that is new would be waited for
}

void write_tensors(std::string_view name, std::string_view listing) {
  constexpr std::int64_t kMostBytes = 1 << 18;
  Json::object_t entries;
  std::int64_t end = 0;
  std::istringstream lines{std::string(listing)};
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string tensor;
    std::string dtype;
    words >> tensor >> dtype;
    std::int64_t bytes = dtype.ends_with("32") ? 4 : dtype.ends_with("16") ? 2 : 1;
    std::vector<int> shape;
    for (std::uint16_t size = 0; words >> size; bytes = std::min(bytes * size, kMostBytes)) shape.emplace_back(size);
    if (dtype.empty() || end + bytes >= kMostBytes) continue;
    entries.emplace_back(tensor, Json{{"dtype", dtype}, {"shape", shape}, {"data_offsets", {end, end + bytes}}});
    end += bytes;
  }
  const std::string header = formats::json_text(std::move(entries));
  const std::uint64_t length = header.size();
  const char filler = listing.ends_with('!') ? '\xFF' : '\x3C';  // NaN, or a small number in every float type
  write_file(name,
             std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + std::string(end, filler));
}

std::string_view take_section(std::string_view& input) {
  constexpr std::string_view kRule = "\n---\n";
  const std::string_view section = input.substr(0, input.find(kRule));
  input.remove_prefix(std::min(section.size() + kRule.size(), input.size()));
  return section;
}

void require(bool promise) {
  if (!promise) std::abort();
}

void attempt(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    // A file's fault names the file. Without that, it has slipped past the readers into code that trusts them.
    if (printable(message) == message && message.starts_with(folder().string())) return;
    std::fprintf(stderr, "a poor message: %s\n", error.what());
    std::abort();
  }
}

void attempt_inspect(const fs::path& model) {
  Report report{.json = "{}"};
  attempt([&] { report = inspect(folder(), {.model = model}); });
  formats::parse_json(report.json, "report");
}

}  // namespace moiety::fuzz

// The library's own needs OpenMP, which clang is often installed without.
void moiety::cpu::parallel_ranges(int /*threads*/, std::int64_t count, RangeWork work) { work(0, count); }

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  moiety::fuzz::fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
