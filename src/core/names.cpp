#include "moiety/detail/names.hpp"

namespace moiety {

static_assert(detail::kNames<Target>.size() == kTargets);

std::string_view name_of(Target target) { return detail::enum_name(target); }
std::string_view name_of(DType dtype) { return detail::enum_name(dtype); }
std::string_view name_of(WeightFormat format) { return detail::enum_name(format); }

}  // namespace moiety
