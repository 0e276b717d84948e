#include "formats/peft/patterns.hpp"

#include <pcre2.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <new>

#include "formats/io/file.hpp"
#include "formats/io/limits.hpp"

namespace moiety::formats {
namespace {

constexpr std::uint32_t kMatchLimit = 1'000'000;
constexpr std::uint32_t kDepthLimit = 10'000;
constexpr std::uint32_t kHeapLimitKiB = 16 << 10;
constexpr std::size_t kNoMatch = -1;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// A pattern that is only a name, in which a dot stands for any character. Real configs have one for each of tens of
// thousands of modules, so these are looked up and not tried in turn.
struct Literal {
  std::string text;
  std::string mask;  // '.' for any character and ' ' for a fixed one
  bool whole = false;
};

std::optional<Literal> as_literal(std::string_view pattern) {
  Literal literal{.whole = pattern.starts_with('^')};
  for (std::size_t at = literal.whole ? 1 : 0; at < pattern.size(); ++at) {
    const bool escaped = pattern.substr(at).starts_with("\\.");
    const char letter = pattern[escaped ? ++at : at];
    if (letter != '.' && letter != '_' && std::isalnum(static_cast<unsigned char>(letter)) == 0) return std::nullopt;
    literal.text += letter;
    literal.mask += letter == '.' && !escaped ? '.' : ' ';
  }
  return literal;
}

// Respells what Python and PCRE2 would both accept but read differently.
std::string from_python(std::string_view pattern) {
  std::string result;
  std::size_t set_start = kNoMatch;  // of the members of an open [set]
  for (std::size_t at = 0; at < pattern.size(); ++at) {
    const std::string_view rest = pattern.substr(at);
    const bool in_set = set_start != kNoMatch;
    if (rest[0] == '\\') {
      result += rest.substr(0, 2);
      ++at;
    } else if (in_set) {
      result += rest[0] == '[' ? "\\[" : rest.substr(0, 1);  // Python has no [[:digit:]]
      if (rest[0] == ']' && at > set_start) set_start = kNoMatch;
    } else {
      const std::size_t after_bound = rest.starts_with("{,") ? rest.find_first_not_of("0123456789", 2) : rest.npos;
      result += after_bound != rest.npos && rest[after_bound] == '}' ? "{0" : rest.substr(0, 1);
      if (rest[0] == '[') set_start = at + (rest.starts_with("[^") ? 2 : 1);
    }
  }
  return result;
}

std::string error_text(int code) {
  PCRE2_UCHAR message[256] = {};
  pcre2_get_error_message(code, message, sizeof(message));
  return reinterpret_cast<const char*>(message);
}

}  // namespace

struct PatternTable::Impl {
  struct Expression {
    std::size_t position;
    std::string pattern;
    Owned<pcre2_code> code;
  };
  using Shape = std::pair<bool, std::string>;  // Literal::whole and Literal::mask

  std::string key;
  std::filesystem::path file;
  Extent extent;
  std::map<Shape, std::map<std::string, std::size_t>> literals;
  std::vector<Expression> expressions;
  Owned<pcre2_match_context> limits{pcre2_match_context_create(nullptr), pcre2_match_context_free};
  Owned<pcre2_match_data> scratch{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::int64_t steps_left = kPatternSteps;

  // PCRE2 calls this before each item of a pattern, which charges the table's budget. One item such as .* can scan the
  // rest of the name, so a long rest costs more.
  static int take_step(pcre2_callout_block* place, void* self) {
    std::int64_t& left = static_cast<Impl*>(self)->steps_left;
    left -= 1 + static_cast<std::int64_t>((place->subject_length - place->current_position) / 64);
    return left < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
  }

  void add(std::string_view pattern, std::size_t position) {
    if (pattern.size() > kMaxPatternBytes) {
      bad_file(file, "the {} key {} is longer than the limit of {} bytes", key, in_quotes(pattern), kMaxPatternBytes);
    }
    if (const std::optional<Literal> literal = as_literal(pattern)) {
      literals[{literal->whole || extent == kWholeName, literal->mask}].emplace(literal->text, position);
    } else {
      expressions.push_back({position, std::string(pattern), compile(pattern)});
    }
    if (literals.size() + expressions.size() > kMaxExpressions) {
      bad_file(file, "{} has more regular expressions than the limit of {}", key, kMaxExpressions);
    }
  }

  Owned<pcre2_code> compile(std::string_view pattern) const {
    const std::string source = extent == kWholeName ? text("(?:{})$", from_python(pattern))
                                                    : text("(.*\\.)?({})$", from_python(pattern));  // as PEFT wraps it
    int error = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code* code = pcre2_compile(
        reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
        PCRE2_ANCHORED | PCRE2_AUTO_CALLOUT | PCRE2_ALT_BSUX | PCRE2_NO_AUTO_POSSESS | PCRE2_NO_START_OPTIMIZE, &error,
        &offset, nullptr);
    if (code == nullptr) {
      bad_file(file, "the {} key {} is not a valid regular expression: {}", key, in_quotes(pattern), error_text(error));
    }
    return {code, pcre2_code_free};
  }

  std::size_t first_literal(std::string_view name) {
    std::size_t first = kNoMatch;
    for (const auto& [shape, positions] : literals) {
      const auto& [whole, mask] = shape;
      --steps_left;
      if (mask.size() > name.size()) continue;
      const std::size_t start = name.size() - mask.size();
      if (start > 0 && (whole || name[start - 1] != '.')) continue;
      std::string tail(name.substr(start));
      for (std::size_t at = mask.find('.'); at != mask.npos; at = mask.find('.', at + 1)) tail[at] = '.';
      steps_left -= std::ssize(tail) / 4;
      if (const auto found = positions.find(tail); found != positions.end()) first = std::min(first, found->second);
    }
    if (steps_left < 0) bad_file(file, "matching the keys of {} takes more steps than the limit", key);
    return first;
  }

  bool matches(const Expression& expression, std::string_view name) {
    const int result = pcre2_match(expression.code.get(), reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0,
                                   scratch.get(), limits.get());
    if (result < PCRE2_ERROR_NOMATCH) {
      bad_file(file, "the {} key {} is too costly a regular expression: {}", key, in_quotes(expression.pattern),
               error_text(result));
    }
    return result != PCRE2_ERROR_NOMATCH;
  }
};

PatternTable::PatternTable(const std::vector<std::string_view>& patterns, std::string_view key,
                           const std::filesystem::path& file, Extent extent)
    : impl_(new Impl{.key = std::string(key), .file = file, .extent = extent}) {
  if (!impl_->limits || !impl_->scratch) throw std::bad_alloc();
  pcre2_set_match_limit(impl_->limits.get(), kMatchLimit);
  pcre2_set_depth_limit(impl_->limits.get(), kDepthLimit);
  pcre2_set_heap_limit(impl_->limits.get(), kHeapLimitKiB);
  pcre2_set_callout(impl_->limits.get(), Impl::take_step, impl_.get());
  for (std::size_t position = 0; position < patterns.size(); ++position) impl_->add(patterns[position], position);
}

PatternTable::PatternTable(PatternTable&&) noexcept = default;
PatternTable::~PatternTable() = default;

std::optional<std::size_t> PatternTable::find(std::string_view name) {
  impl_->steps_left += impl_->extent == kWholeName ? kTargetStepsPerName : kPatternStepsPerName;
  const std::size_t literal = impl_->first_literal(name);
  for (const Impl::Expression& expression : impl_->expressions) {
    if (expression.position > literal) break;
    if (impl_->matches(expression, name)) return expression.position;
  }
  return literal == kNoMatch ? std::nullopt : std::optional(literal);
}

}  // namespace moiety::formats
