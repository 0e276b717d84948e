#include "formats/peft/patterns.hpp"

#include "formats/drafts.hpp"
#include "formats/io/limits.hpp"

namespace moiety::test {
namespace {

const std::string kName = "model.layers.12.mlp.experts.3.gate_up_proj";

formats::PatternTable table_of(const std::vector<std::string>& patterns) {
  return {{patterns.begin(), patterns.end()}, "rank_pattern", "adapter_config.json"};
}

// Each answer is that of Python's re.match(rf"(.*\.)?({pattern})$", name).
TEST(PatternTest, MatchesAsPeftDoes) {
  const std::pair<std::string, bool> answers[] = {
      {"gate_up_proj", true},
      {"up_proj", false},
      {"gate_up", false},
      {"experts.3.gate_up_proj", true},
      {"gate.up.proj", true},
      {R"(gate\.up_proj)", false},
      {R"(3\.gate_up_proj)", true},
      {"2.mlp.experts.3.gate_up_proj", false},
      {"^model.layers.12.mlp.experts.3.gate_up_proj", true},
      {"^gate_up_proj", false},
      {"", false},
      {R"(.*\.gate_up_proj)", true},
      {".*up_proj", true},
      {"down_proj|gate_up_proj", true},
      {R"(layers\.(?P<n>\d+)\..*)", true},
      {R"(layers\.\d{,2}\..*)", true},
      {R"(layers\.\d{,1}\..*)", false},
      {R"(experts\.[]{,3}]\.\w+\Z)", true},
      {R"(experts\.[[:digit:]]\.\w+)", false},
      {R"(\u0067ate_up_proj)", true},
      {"(?i:GATE)_up_proj", true},
      {R"((?<=3\.)gate(?!_proj).*)", true},
  };
  for (const auto& [pattern, matches] : answers) {
    EXPECT_EQ(table_of({pattern}).find(kName).has_value(), matches) << pattern;
  }
}

TEST(PatternTest, TheFirstInFileOrderWins) {
  EXPECT_EQ(table_of({"down_proj", ".*proj", "gate_up_proj"}).find(kName), 1);
  EXPECT_EQ(table_of({"down_proj", "gate_up_proj", ".*proj"}).find(kName), 1);
  EXPECT_EQ(table_of({kName, "gate_up_proj"}).find(kName), 0);
  EXPECT_EQ(table_of({"gate_up_proj", kName}).find(kName), 0);
}

TEST(PatternTest, AKeyForEveryModuleOfALargeModelIsWithinTheLimits) {
  std::vector<std::string> names;
  for (int at = 0; at < 48 * 384; ++at) {
    names.push_back("model.layers." + std::to_string(at / 384) + ".mlp.experts." + std::to_string(at % 384) +
                    ".up_proj");
  }
  names.emplace_back(R"(.*\.gate_up_proj)");
  formats::PatternTable table = table_of(names);
  for (std::size_t at = 0; at + 1 < names.size(); ++at) {
    ASSERT_EQ(table.find(names[at]), at);
    ASSERT_FALSE(table.find(names[at] + "2"));
  }
}

TEST(PatternTest, AnExpressionThatWouldNeverEndIsRefused) {
  for (const std::string pattern : {R"((.*)*\d\d\d)", R"((.|.|.)+\d\d\d)", R"((.*.*.*.*.*.*.*.*.*.*)\d\d\d)", "(?R)"}) {
    EXPECT_TRUE(refused({"adapter_config.json", "rank_pattern", "regular expression"}, [&] {
      table_of({pattern}).find(kName);
    })) << pattern;
  }
}

TEST(PatternTest, ManyCostlyMatchesShareOneBudget) {
  formats::PatternTable table = table_of({R"(.*.*.*\d\d\d)"});
  EXPECT_FALSE(table.find(kName));
  EXPECT_TRUE(refused({"too costly"}, [&] {
    for (int name = 0; name < 3072; ++name) table.find(kName);
  }));
}

TEST(PatternTest, SizesAreLimited) {
  EXPECT_NO_THROW(table_of({std::string(formats::kMaxPatternBytes - 1, 'a') + "*"}));
  EXPECT_TRUE(refused({"limit of 4096 bytes"}, [] { table_of({std::string(formats::kMaxPatternBytes + 1, 'a')}); }));
  EXPECT_TRUE(refused({"more regular expressions"}, [] { table_of({formats::kMaxExpressions + 1, "a*"}); }));
  EXPECT_TRUE(refused({"not a valid"}, [] { table_of({std::string(2000, '(') + std::string(2000, ')')}); }));
  EXPECT_TRUE(refused({"not a valid"}, [] { table_of({"((ab){60000}){60000}"}); }));
  EXPECT_TRUE(refused({"'*up_proj' is not a valid regular expression: "}, [] { table_of({"*up_proj"}); }));
}

}  // namespace
}  // namespace moiety::test
