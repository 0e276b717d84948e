#include "formats/io/json.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/fork.hpp"
#include "formats/io/file.hpp"
#include "formats/io/limits.hpp"

namespace moiety::formats {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::pair<std::string_view, double> kNonFinite[] = {
    {"NaN", std::numeric_limits<double>::quiet_NaN()}, {"Infinity", kInfinity}, {"-Infinity", -kInfinity}};

// Python writes NaN and Infinity, which are not JSON and which the parser refuses. So each is replaced by null before
// parsing, and the builder is told which nulls to turn back.
struct StrictText {
  std::string text;
  std::vector<std::pair<std::size_t, double>> non_finite;  // by the count of nulls before it
};

StrictText make_strict(std::string_view source) {
  StrictText strict;
  std::size_t nulls = 0;
  std::size_t copied = 0;
  bool in_string = false;
  const char* const bytes = source.data();
  for (std::size_t at = 0, size = source.size(); at < size && strict.non_finite.size() <= kMaxJsonValues; ++at) {
    const char byte = bytes[at];
    if (byte == '"') in_string = !in_string;
    if (in_string && byte == '\\') ++at;
    if (in_string || (byte != 'n' && byte != 'N' && byte != 'I' && byte != '-')) continue;
    if (source.substr(at).starts_with("null")) ++nulls;
    for (const auto& [word, value] : kNonFinite) {
      if (!source.substr(at).starts_with(word)) continue;
      strict.text.append(source.substr(copied, at - copied)).append("null");
      strict.non_finite.emplace_back(nulls++, value);
      copied = at + word.size();
      at = copied - 1;
      break;
    }
  }
  strict.text.append(source.substr(copied));
  return strict;
}

// Builds the value from the parser's events. nlohmann's own builder has no limits on depth or size, and searches an
// object for each key that it adds, which takes quadratic time for an index of 100,000 tensors.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  Builder(const StrictText& strict, const std::filesystem::path& file) : strict_(strict), file_(file) {}

  Json take() { return std::move(root_); }

  bool null() override {
    const bool replaced = replaced_ < strict_.non_finite.size() && strict_.non_finite[replaced_].first == nulls_;
    ++nulls_;
    return add(replaced ? Json(strict_.non_finite[replaced_++].second) : Json());
  }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(std::int64_t value) override { return add(value); }
  bool number_unsigned(std::uint64_t value) override {
    return add(std::in_range<std::int64_t>(value) ? Json(value) : Json(static_cast<double>(value)));
  }
  bool number_float(double value, const std::string& /*spelling*/) override { return add(value); }
  bool string(std::string& value) override { return add(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open(); }
  bool key(std::string& name) override {
    open_.back().keys.push_back(name);
    return true;
  }
  bool end_object() override {
    auto [keys, values] = close();
    Json::object_t members;
    members.reserve(keys.size());
    for (std::size_t i = 0; i < keys.size(); ++i) members.emplace_back(std::move(keys[i]), std::move(values[i]));
    return add(std::move(members));
  }
  bool start_array(std::size_t /*size*/) override { return open(); }
  bool end_array() override { return add(close().values); }
  bool parse_error(std::size_t position, const std::string& /*token*/, const Json::exception& error) override {
    if (position > strict_.text.size()) bad_file(file_, "the JSON ends too soon (truncated?)");
    const std::string_view message = error.what();  // "[the exception's id] the cause"
    bad_file(file_, "invalid JSON, or not UTF-8: {}", message.substr(message.find("] ") + 2, 200));
  }

 private:
  // An array or an object whose end has not been read yet.
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool open() {
    if (open_.size() == kMaxJsonDepth) bad_file(file_, "the JSON is nested deeper than the limit of {}", kMaxJsonDepth);
    open_.emplace_back();
    return true;
  }
  Container close() {
    Container container = std::move(open_.back());
    open_.pop_back();
    return container;
  }
  bool add(Json value) {
    if (++values_ > kMaxJsonValues) bad_file(file_, "the JSON has more values than the limit of {}", kMaxJsonValues);
    (open_.empty() ? root_ : open_.back().values.emplace_back()) = std::move(value);
    return true;
  }

  const StrictText& strict_;
  const std::filesystem::path& file_;
  Json root_;
  std::vector<Container> open_;
  std::size_t values_ = 0;
  std::size_t nulls_ = 0;
  std::size_t replaced_ = 0;
};

}  // namespace

Json parse_json(std::string_view source, const std::filesystem::path& file) {
  const StrictText strict = make_strict(source);
  Builder builder(strict, file);
  Json::sax_parse(strict.text.data(), strict.text.data() + strict.text.size(), &builder);
  Json root = builder.take();
  if (!root.is_object()) bad_file(file, "the JSON is not an object");
  return root;
}

std::shared_ptr<const Json> read_json(const File& file) {
  if (std::cmp_greater(file.size(), kMaxJsonBytes)) {
    bad_file(file.path(), "{} bytes of JSON are more than the limit of {}", file.size(), kMaxJsonBytes);
  }
  return std::make_shared<const Json>(parse_json(file.read(0, file.size()), file.path()));
}

bool is_null(const Json& value) { return value.is_null(); }
bool is_object(const Json& value) { return value.is_object(); }

bool is_set(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number()) return value.get<double>() != 0;
  return value.is_string() ? !string_of(value)->empty() : !value.empty();
}

const std::string* string_of(const Json& value) { return value.get_ptr<const std::string*>(); }

std::optional<std::int64_t> integer_of(const Json& value) {
  if (value.is_number_integer()) return value.get<std::int64_t>();
  const auto* real = value.get_ptr<const double*>();
  if (real == nullptr || !(std::abs(*real) < 0x1p63) || *real != std::trunc(*real)) return std::nullopt;
  return static_cast<std::int64_t>(*real);
}

std::optional<double> number_of(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (const std::string* tagged = string_of(member(value, "__float__"))) {  // how transformers 5 writes these
    for (const auto& [word, number] : kNonFinite) {
      if (*tagged == word) return number;
    }
  }
  return std::nullopt;
}

const Json& member(const Json& object, std::string_view key) {
  const Json& null = process_wide([] { return Json(); });
  const auto* members = object.get_ptr<const Json::object_t*>();
  if (members == nullptr) return null;
  const auto found = std::find_if(members->rbegin(), members->rend(), [&](const auto& it) { return it.first == key; });
  return found == members->rend() ? null : found->second;
}

std::vector<std::pair<std::string_view, const Json&>> members_of(const Json& object) {
  const auto* members = object.get_ptr<const Json::object_t*>();
  if (members == nullptr) return {};
  return {members->begin(), members->end()};
}

std::vector<const Json*> items_of(const Json& array) {
  std::vector<const Json*> items;
  for (std::size_t i = 0; array.is_array() && i < array.size(); ++i) items.push_back(&array[i]);
  return items;
}

std::string python_json_text(const Json& value) {
  if (const std::optional<double> number = number_of(value); number && !std::isfinite(*number)) {
    return std::isnan(*number) ? "NaN" : *number > 0 ? "Infinity" : "-Infinity";
  }
  if (!value.is_structured()) return json_text(value);
  std::string items;
  for (const auto& [key, item] : members_of(value)) items += text(",{}:{}", json_text(key), python_json_text(item));
  for (const Json* item : items_of(value)) items += text(",{}", python_json_text(*item));
  items.erase(0, 1);
  return value.is_array() ? text("[{}]", items) : text("{{{}}}", items);
}

std::string json_text(const Json& value, int indent) {
  return value.dump(indent, ' ', true, Json::error_handler_t::replace);
}

}  // namespace moiety::formats
