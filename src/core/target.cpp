#include "moiety/adapter.hpp"

namespace moiety {

std::string_view name_of(Target target) {
  constexpr std::array<std::string_view, kTargets> kNames{"gate",      "up",          "down",   "shared_gate",
                                                          "shared_up", "shared_down", "router", "shared_expert_gate",
                                                          "latent_in", "latent_out"};
  return kNames.at(static_cast<std::size_t>(target));
}

}  // namespace moiety
