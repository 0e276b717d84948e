#include "formats/peft/adapter_fingerprint.hpp"

namespace moiety::formats {
namespace {

// Experts that share a factor have the same view of it, which is then read once.
class LastFactor {
 public:
  Fingerprint fingerprint(const TensorView& factor, int threads) {
    if (factor != view_) fingerprint_ = moiety::fingerprint_of(factor, threads);
    view_ = factor;
    return fingerprint_;
  }

 private:
  TensorView view_;
  Fingerprint fingerprint_ = 0;
};

}  // namespace

Fingerprint fingerprint_of(const AdapterViews& views, int threads) {
  Fingerprint whole = 0;
  for (const std::vector<ExpertViews>& experts : views) {
    whole = mix(whole, experts.size());
    LastFactor a;
    LastFactor b;
    for (const ExpertViews& expert : experts) {
      whole = mix(whole, expert.a.defined() ? bits_as<std::uint64_t>(expert.scale) : 0);
      if (expert.a.defined())
        whole = mix(mix(whole, a.fingerprint(expert.a, threads)), b.fingerprint(expert.b, threads));
    }
  }
  return whole;
}

}  // namespace moiety::formats
