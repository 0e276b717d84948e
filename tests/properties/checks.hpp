// The properties. Each returns a report of what is wrong, or nothing.
#pragma once

#include <string>

#include "properties/engine.hpp"
#include "properties/subject.hpp"

namespace moiety::test {

/// One engine's run of a sample's batch.
struct Trial {
  const Engine& engine;
  const Sample& sample;
  Subject& subject;
  Results results;
};

/// The routing, the output, the output without adapters and the adapters' effect agree with the reference's.
std::string check_accuracy(const Trial& trial, Subject& reference);

/// A token's bits depend only on that token and its adapter.
std::string check_invariance(const Trial& trial);

inline Tokens without_adapters(Tokens tokens) {
  for (Token& token : tokens) token.adapter = -1;
  return tokens;
}

/// The items at these positions.
template <class T>
std::vector<T> picked(const std::vector<T>& all, const std::vector<std::int64_t>& positions) {
  std::vector<T> some;
  for (const std::int64_t position : positions) some.push_back(all[position]);
  return some;
}

}  // namespace moiety::test
