// JSON as Python reads and writes it, held in nlohmann's value type.
//
// That library is slow to compile, so this header only declares the type. The functions here are enough to read a
// value, and only the files that build values include <nlohmann/json.hpp>.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace moiety::formats {

class File;

/// Objects keep the file's order, on which rank_pattern depends. Looking up a key takes time in the number of keys.
using Json = nlohmann::ordered_json;

/// Takes a UTF-8 byte-order mark, NaN and Infinity too. The result is an object. `file` is for messages.
Json parse_json(std::string_view source, const std::filesystem::path& file);
/// The same for a whole file. It gives a pointer, which a caller can hold without the type's definition.
std::shared_ptr<const Json> read_json(const File& file);

bool is_null(const Json& value);
bool is_object(const Json& value);
/// As Python's bool(): false for null, false, 0 and whatever is empty.
bool is_set(const Json& value);

/// Null unless it is a string.
const std::string* string_of(const Json& value);
/// 16.0 counts as 16.
std::optional<std::int64_t> integer_of(const Json& value);
std::optional<double> number_of(const Json& value);

/// The value at `key`, or JSON's null if there is none. As in Python, the last of a repeated key counts.
const Json& member(const Json& object, std::string_view key);
/// In the file's order, with every repeat of a key. It is empty for what is no object.
std::vector<std::pair<std::string_view, const Json&>> members_of(const Json& object);
/// It is empty for what is no array.
std::vector<const Json*> items_of(const Json& array);

/// In ASCII, and on one line if `indent` is negative.
std::string json_text(const Json& value, int indent = -1);
/// On one line, for Python's reader: with NaN and Infinity, which `json_text` writes as null.
std::string python_json_text(const Json& value);

}  // namespace moiety::formats
