#include <algorithm>
#include <atomic>

#include "core/agreement.hpp"
#include "core/fork.hpp"
#include "core/threads.hpp"

namespace moiety {
namespace {

constexpr std::int64_t kValuesWorthThreads = 1 << 16;

int threads_for(const HashedValues& values, const KernelLaunch& on) {
  return values.rows() * values.columns() < kValuesWorthThreads ? 1 : on.threads;
}

void add(Fingerprint& sum, Fingerprint term) { std::atomic_ref(sum).fetch_add(term, std::memory_order_relaxed); }

class HostKernels final : public AgreementKernels {
 public:
  void run(const Fingerprinting& work, const KernelLaunch& on) const override {
    const HashedValues& values = work.values;
    cpu::parallel_ranges(threads_for(values, on), values.rows(), [&](std::int64_t begin, std::int64_t end) {
      Fingerprint sum = 0;
      for (std::int64_t row = begin; row < end; ++row) sum += values.sum(work.key, row, 0, values.columns(), 1);
      add(*work.sum, work.factor * sum);
    });
  }

  void run(const Stamping& stamping, const KernelLaunch& /*on*/) const override {
    Header sums;
    for (int item = 0, items = stamping.items(); item < items; ++item) {
      sums[stamping.topic_of(item)] += stamping.sample(item);
    }
    for (int index = 0; index < stamping.weight_count * kSamples; ++index) {
      sums[Topic::kWeights] += stamping.sample_weights(index);
    }
    stamping.write(sums[Topic::kWeights], sums[Topic::kAdapters], sums[Topic::kSliceAdapters]);
  }

  void run(const BatchFingerprinting& work, const KernelLaunch& on) const override {
    cpu::parallel_ranges(threads_for(work.input, on), work.tokens, [&](std::int64_t begin, std::int64_t end) {
      Header sums;
      for (auto token = static_cast<int>(begin); token < end; ++token) {
        if (!work.reads(token)) continue;
        sums[Topic::kInput] += work.input_sum(token, 0, static_cast<int>(work.input.columns()), 1);
        sums[Topic::kAdapterIds] += work.adapter_term(token);
        for (int choice = 0; choice < work.top_k; ++choice) sums[Topic::kRouting] += work.routing_term(token, choice);
      }
      for (const Topic topic : {Topic::kInput, Topic::kAdapterIds, Topic::kRouting})
        add((*work.to)[topic], sums[topic]);
    });
  }

  void run(const Comparison& comparison, const KernelLaunch& /*on*/) const override {
    std::uint32_t least = comparison.precedence(0);
    std::uint32_t flags = 0;
    std::uint64_t replicas = 0;
    for (int rank = 0; rank < comparison.ranks; ++rank) {
      least = std::min(least, comparison.precedence(rank));
      flags |= comparison.all[rank].flags;
      replicas += comparison.all[rank][Topic::kReplicas];
    }
    comparison.conclude(least, flags, replicas);
  }

  void run(const Spoiling& spoiling, const KernelLaunch& /*on*/) const override {
    for (std::int64_t token = 0; token < spoiling.output.rows; ++token) {
      if (spoiling.spoils(token)) spoiling.fill(token, 0, 1);
    }
  }

  std::shared_ptr<Notices> make_notices(Device /*device*/) const override { return std::make_shared<Notices>(); }
};

}  // namespace

const AgreementKernels& host_agreement_kernels() {
  return process_wide([] { return HostKernels(); });
}

}  // namespace moiety
