#include "backends/cuda/backward/factor_jobs.hpp"

#include <algorithm>

namespace moiety::cuda {
namespace {

constexpr std::int64_t kMostPartials = 8 << 20;
constexpr std::int64_t kRowsPerPiece = 512;  // of the batch, at least

std::int64_t floats_per_piece(std::int64_t features) {
  return round_up(features, FactorLaunch::kWarpFeatures) * 2 * kChunkRanks;
}

/// A factor's gradient as [E or 1, r, features].
struct WantedFactor {
  TensorView view;
  int matrix;

  int chunks() const { return view.defined() ? static_cast<int>(ceil_div(view.shape[1], kChunkRanks)) : 0; }
  GradientChunk chunk(int index) const {
    if (index >= chunks()) return {};
    const std::int64_t first = std::int64_t{index} * kChunkRanks;
    return {.to = view.select(1, first).data,
            .expert_stride = view.strides[0],
            .rank_stride = view.strides[1],
            .feature_stride = view.strides[2],
            .dtype = view.dtype,
            .matrix = static_cast<std::uint8_t>(matrix),
            .index = static_cast<std::uint8_t>(index),
            .ranks = static_cast<std::uint8_t>(std::min<std::int64_t>(view.shape[1] - first, kChunkRanks))};
  }
};

WantedFactor wanted_b(const Lora& gradients, int matrix) {
  return {gradients.b.defined() ? gradients.b.transpose(1, 2) : TensorView(), matrix};
}

class JobQueue {
 public:
  JobQueue(FactorLaunch& launch, std::span<float> partials, Stream stream)
      : launch_(launch), partials_(partials), stream_(stream) {
    launch_.count = 0;
  }

  void add(FactorIndex rows, int slot, const WantedFactor& factor) {
    for (int index = 0; index < factor.chunks(); index += 2) {
      add_job(rows, slot, factor.view.shape[0], {.chunks = {factor.chunk(index), factor.chunk(index + 1)}});
    }
  }

  /// Gate's and up's A read the same rows, so their chunks go side by side where they can.
  void add_both(FactorIndex rows, int slot, const WantedFactor& gate, const WantedFactor& up) {
    if (gate.chunks() != up.chunks() || gate.view.shape[0] != up.view.shape[0]) {
      add(rows, slot, gate);
      add(rows, slot, up);
      return;
    }
    for (int index = 0; index < gate.chunks(); ++index) {
      add_job(rows, slot, gate.view.shape[0],
              {.chunks = {gate.chunk(index), up.chunk(index)}, .adds_chunks = gate.view == up.view});
    }
  }

  void flush() {
    if (launch_.count > 0) launch_factor_gradients(launch_, stream_);
    launch_.count = 0;
    used_ = 0;
  }

 private:
  /// Enough to fill the GPU. The pieces decide a gradient's bits, so they must not depend on the other adapters.
  int pieces_for(int features) const {
    constexpr std::int64_t kWarpsOfGpu = 2048;
    const std::int64_t most =
        std::min({launch_.set_rows / kRowsPerPiece, kWarpsOfGpu * FactorLaunch::kWarpFeatures / features,
                  std::ssize(partials_) / floats_per_piece(features)});
    return static_cast<int>(std::max<std::int64_t>(most, 1));
  }

  void add_job(FactorIndex rows, int slot, std::int64_t experts, FactorJob job) {
    const int features = launch_.rows[rows].features;
    job.rows = rows;
    job.slot = static_cast<std::int16_t>(slot);
    job.pieces = experts == 1 ? pieces_for(features) : 0;
    const std::int64_t floats = job.pieces > 1 ? job.pieces * floats_per_piece(features) : 0;
    if (launch_.count == FactorLaunch::kMostJobs || used_ + floats > std::ssize(partials_)) flush();
    job.partials = partials_.data() + used_;
    used_ += floats;
    const FactorJob* last = launch_.count > 0 ? &launch_.jobs[launch_.count - 1] : nullptr;
    job.end_block = last != nullptr ? last->end_block : 0;
    if (last == nullptr || last->rows != rows || last->pieces > 0 || job.pieces > 0) {
      job.end_block += (job.pieces > 0 ? job.pieces : launch_.experts) * ceil_div(features, kFactorBlockFeatures);
    }
    launch_.jobs[launch_.count++] = job;
  }

  FactorLaunch& launch_;
  const std::span<float> partials_;
  const Stream stream_;
  std::int64_t used_ = 0;
};

}  // namespace

std::int64_t partial_sums_room(std::int64_t rows, std::int64_t features) {
  return std::min(kMostPartials, FactorLaunch::kMostJobs * (rows / kRowsPerPiece) * floats_per_piece(features));
}

void launch_factor_jobs(FactorLaunch& launch, std::span<const SlotGradients> wanted, ExpertSetIndex set,
                        std::span<float> partials, Stream stream) {
  JobQueue queue(launch, partials, stream);
  const bool gated = launch.rows[kGateUpA].factors[1] != nullptr;
  const int up = gated ? 1 : 0;
  // Jobs that follow each other on the same rows share their blocks, so the adapters are the inner loop.
  const auto for_each_adapter = [&](auto add) {
    for (const SlotGradients& adapter : wanted) add(adapter.slot, set == kRouted ? adapter.routed : adapter.shared);
  };
  using Of = const ExpertGradients&;
  for_each_adapter([&](int slot, Of of) { queue.add_both(kGateUpA, slot, {of.gate.a, 0}, {of.up.a, up}); });
  for_each_adapter([&](int slot, Of of) { queue.add(kDownB, slot, wanted_b(of.down, 0)); });
  for_each_adapter([&](int slot, Of of) { queue.add(kFirstB, slot, wanted_b(of.gate, 0)); });
  for_each_adapter([&](int slot, Of of) { queue.add(gated ? kSecondB : kFirstB, slot, wanted_b(of.up, up)); });
  for_each_adapter([&](int slot, Of of) { queue.add(kDownA, slot, {of.down.a, 0}); });
  queue.flush();
}

}  // namespace moiety::cuda
