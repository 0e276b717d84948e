// The keys of quantisation configs that say nothing of how stored weights become numbers.
#pragma once

#include <string_view>

namespace moiety::formats {

bool is_harmless_key(std::string_view key);

}  // namespace moiety::formats
