#include "adapters/origin.hpp"

#include "core/text.hpp"

namespace moiety {
namespace {

std::string describe(const AdapterOrigin& origin) {
  const std::string layer = origin.layer ? text("layer {}", *origin.layer) : "a layer";
  return text("{} of {}", origin.part.empty() ? "all" : origin.part, layer);
}

}  // namespace

void AdapterOrigin::check(const Adapter& adapter) const {
  const AdapterOrigin* theirs = adapter.origin.get();
  if (theirs == nullptr || (theirs->part == part && (!layer || !theirs->layer || layer == theirs->layer))) return;
  fail(ErrorCode::kInvalidArgument, "adapter: it was read or cut for {}, and this takes one for {}", describe(*theirs),
       describe(*this));
}

}  // namespace moiety
