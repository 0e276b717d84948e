#include "formats/io/json.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "formats/io/file.hpp"
#include "formats/io/limits.hpp"

namespace moiety::formats {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::pair<std::string_view, double> kNonFinite[] = {
    {"NaN", std::numeric_limits<double>::quiet_NaN()}, {"Infinity", kInfinity}, {"-Infinity", -kInfinity}};

// Strict JSON has no word for these numbers, so each becomes null, and the builder is told which nulls they were.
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

class Builder final : public nlohmann::json_sax<nlohmann::json> {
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
  bool start_object(std::size_t /*size*/) override { return open(Json::Object()); }
  bool key(std::string& name) override {
    open_.back().as<Json::Object>()->emplace_back(name, Json());
    return true;
  }
  bool end_object() override { return close(); }
  bool start_array(std::size_t /*size*/) override { return open(Json::Array()); }
  bool end_array() override { return close(); }
  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    if (position > strict_.text.size()) bad_file(file_, "the JSON ends too soon (truncated?)");
    const std::string_view message = error.what();  // "[the exception's id] the cause"
    bad_file(file_, "invalid JSON: {}", message.substr(message.find("] ") + 2, 200));
  }

 private:
  bool open(Json container) {
    if (open_.size() == kMaxJsonDepth) bad_file(file_, "the JSON is nested deeper than the limit of {}", kMaxJsonDepth);
    open_.push_back(std::move(container));
    return true;
  }
  bool close() {
    Json container = std::move(open_.back());
    open_.pop_back();
    return add(std::move(container));
  }
  bool add(Json value) {
    if (++values_ > kMaxJsonValues) bad_file(file_, "the JSON has more values than the limit of {}", kMaxJsonValues);
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (auto* array = open_.back().as<Json::Array>()) {
      array->push_back(std::move(value));
    } else {
      open_.back().as<Json::Object>()->back().second = std::move(value);
    }
    return true;
  }

  const StrictText& strict_;
  const std::filesystem::path& file_;
  Json root_;
  std::vector<Json> open_;
  std::size_t values_ = 0;
  std::size_t nulls_ = 0;
  std::size_t replaced_ = 0;
};

void write(const Json& value, int indent, int depth, std::string& out);

void write_item(const Json& item, int indent, int depth, std::string& out) { write(item, indent, depth, out); }

void write_item(const std::pair<std::string, Json>& member, int indent, int depth, std::string& out) {
  write(member.first, indent, depth, out);
  out += indent < 0 ? ":" : ": ";
  write(member.second, indent, depth, out);
}

template <class Items>
void write_items(const Items& items, std::string_view brackets, int indent, int depth, std::string& out) {
  const auto new_line = [&](int level) {
    if (indent >= 0) out.append(1, '\n').append(static_cast<std::size_t>(indent) * level, ' ');
  };
  out += brackets.front();
  for (const auto& item : items) {
    if (&item != items.data()) out += ',';
    new_line(depth + 1);
    write_item(item, indent, depth + 1, out);
  }
  if (!items.empty()) new_line(depth);
  out += brackets.back();
}

void write(const Json& value, int indent, int depth, std::string& out) {
  if (const auto* object = value.as<Json::Object>()) return write_items(*object, "{}", indent, depth, out);
  if (const auto* array = value.as<Json::Array>()) {
    const bool of_numbers = !array->empty() && array->front().number();
    return write_items(*array, "[]", of_numbers ? -1 : indent, depth, out);
  }
  nlohmann::json scalar;
  if (const auto* flag = value.as<bool>()) scalar = *flag;
  if (const auto* integer = value.as<std::int64_t>()) scalar = *integer;
  if (const auto* number = value.as<double>()) scalar = *number;
  if (const auto* string = value.as<std::string>()) scalar = *string;
  out += scalar.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

}  // namespace

bool Json::is_set() const {
  if (const auto* flag = as<bool>()) return *flag;
  if (const auto* string = as<std::string>()) return !string->empty();
  if (const auto* array = as<Array>()) return !array->empty();
  if (const auto* object = as<Object>()) return !object->empty();
  return number().value_or(0) != 0;
}

std::optional<std::int64_t> Json::integer() const {
  if (const auto* exact = as<std::int64_t>()) return *exact;
  const auto* real = as<double>();
  if (real == nullptr || !(std::abs(*real) < 0x1p63) || *real != std::trunc(*real)) return std::nullopt;
  return static_cast<std::int64_t>(*real);
}

std::optional<double> Json::number() const {
  if (const auto* exact = as<std::int64_t>()) return static_cast<double>(*exact);
  if (const auto* real = as<double>()) return *real;
  if (const auto* tagged = (*this)["__float__"].as<std::string>()) {  // how transformers 5 writes these
    for (const auto& [word, value] : kNonFinite) {
      if (*tagged == word) return value;
    }
  }
  return std::nullopt;
}

const Json* Json::find(std::string_view key) const {
  const auto* object = as<Object>();
  if (object == nullptr) return nullptr;
  const auto member = std::find_if(object->rbegin(), object->rend(), [&](const auto& m) { return m.first == key; });
  return member == object->rend() ? nullptr : &member->second;
}

const Json& Json::operator[](std::string_view key) const {
  static const Json null;
  const Json* member = find(key);
  return member == nullptr ? null : *member;
}

std::string Json::dump(int indent) const {
  std::string out;
  write(*this, indent, 0, out);
  return out;
}

Json parse_json(std::string_view source, const std::filesystem::path& file) {
  if (source.starts_with("\xFF\xFE") || source.starts_with("\xFE\xFF")) bad_file(file, "is UTF-16; save it as UTF-8");
  const StrictText strict = make_strict(source);
  Builder builder(strict, file);
  nlohmann::json::sax_parse(strict.text.data(), strict.text.data() + strict.text.size(), &builder);
  Json root = builder.take();
  if (root.as<Json::Object>() == nullptr) bad_file(file, "the JSON is not an object");
  return root;
}

Json read_json(const File& file) {
  if (std::cmp_greater(file.size(), kMaxJsonBytes)) {
    bad_file(file.path(), "{} bytes of JSON are more than the limit of {}", file.size(), kMaxJsonBytes);
  }
  return parse_json(file.read(0, file.size()), file.path());
}

Json read_json(const std::filesystem::path& file) { return read_json(File(file)); }

}  // namespace moiety::formats
