// What the fuzz targets share. The readers take folders, so each input is first written to one.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>

namespace moiety::fuzz {

/// Defined by each target.
void fuzz(std::string_view input);

const std::filesystem::path& folder();
/// An empty `bytes` removes the file.
void write_file(std::string_view name, std::string_view bytes);
/// A sound safetensors file from lines of "name dtype size...". Mutations of a real header would rarely keep its
/// offsets right, and so would rarely get past the first reader.
void write_tensors(std::string_view name, std::string_view listing);

/// Removes what stands before the next line "---", and returns it.
std::string_view take_section(std::string_view& input);

/// Aborts unless `action` returns, or throws a moiety::Error with a printable message.
void attempt(const std::function<void()>& action);
void require(bool promise);
/// Attempts a report, which must be JSON.
void attempt_inspect(const std::filesystem::path& model = {});

}  // namespace moiety::fuzz
