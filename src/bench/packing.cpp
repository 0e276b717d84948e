// The dispatchers' own kernels on one rank, each against a plain copy that reads and writes as many bytes.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "bench/suites.hpp"
#include "bench/timing.hpp"
#include "core/exchange.hpp"
#include "core/text.hpp"

namespace moiety::bench {
namespace {

constexpr int kPackingRounds = 20;
constexpr int kGatheringRanks = 8;

struct Way {
  const char* name;
  int ranks;  // 0 for an all-gather, which packs each token once
};

class RankBatch {
 public:
  RankBatch(const Machine& machine, const Shape& shape, DType dtype, int tokens, int ranks)
      : machine_(machine),
        on_{machine.device(), machine.stream(), machine.threads()},
        tokens_(tokens),
        top_k_(static_cast<int>(shape.top_k)),
        input_(machine.random(dtype, {tokens, shape.hidden}, 1, 1)),
        output_(dtype, on_.device, {tokens, shape.hidden}),
        weights_(machine.random(DType::kF32, {tokens, top_k_}, 1, 2)),
        copies_(tokens, 1) {
    std::vector<std::int32_t> owners(shape.experts);
    for (int expert = 0; expert < shape.experts; ++expert) owners[expert] = expert * ranks / shape.experts;
    std::vector<std::int32_t> order(shape.experts);
    std::iota(order.begin(), order.end(), 0);
    std::vector<std::int32_t> ids;
    std::mt19937 random(1);
    for (int token = 0; token < tokens; ++token) {
      std::ranges::shuffle(order, random);
      std::sort(order.begin(), order.begin() + top_k_);
      ids.insert(ids.end(), order.begin(), order.begin() + top_k_);
      for (int j = 1; j < top_k_; ++j) copies_[token] += owners[order[j]] != owners[order[j - 1]] ? 1 : 0;
    }
    binning_ = {.ids = Strided(upload(ids).split(0, tokens)),
                .bin_of = static_cast<const std::int32_t*>(upload(owners).data),
                .id_count = static_cast<int>(shape.experts),
                .tokens = tokens,
                .top_k = top_k_,
                .bins = ranks,
                .once = true,
                .capacity = tokens};
    if (ranks == 0) return;
    binning_.positions = static_cast<std::int32_t*>(upload(ids).data);
    binning_.totals = totals_ = static_cast<std::int32_t*>(upload(std::vector<std::int32_t>(ranks)).data);
  }

  void measure(Payload payload, const std::string& name, const std::string& shape, Results& results) {
    const TensorView& input = input_;
    const RowFormat format(payload, input.dtype, input.shape[1], top_k_);
    const int rows = std::accumulate(copies_.begin(), copies_.end(), 0);
    const bool gathers = binning_.bins == 0;
    const Tensor packed(DType::kU8, on_.device, {rows, format.bytes});
    const Tensor values = machine_.random(input.dtype, {gathers ? kGatheringRanks * rows : rows, input.shape[1]}, 1, 3);
    auto* const data = static_cast<std::byte*>(packed.view().data);
    const std::int64_t row_bytes = input.shape[1] * size_of(input.dtype);
    const auto time = [&](const char* step, std::int64_t moved, const std::function<void()>& work) {
      results.add(against_copy({.name = text("{} {}", step, name), .shape = shape, .tokens = tokens_}, moved, work));
    };

    time("pack", tokens_ * row_bytes + std::int64_t{rows} * format.bytes, [&] { pack(format, data); });
    TensorView received = values.view().slice(0, 0, rows);
    if (payload == Payload::kPlain) {
      received.data = data;
      received.strides[0] = format.bytes / size_of(input.dtype);
      time("sum", values.bytes() + tokens_ * row_bytes, [&] { sum(values, gathers ? kGatheringRanks : top_k_); });
    } else {
      time("unpack", rows * (row_bytes + format.bytes), [&] {
        run_kernel(Unpacking{format, data, rows, Strided(received)}, on_);
      });
    }
    sum(received, gathers ? 1 : top_k_);
    check(payload == Payload::kNvfp4 ? 0.2 : payload == Payload::kFp8 ? 0.07 : 0.01);
  }

 private:
  TensorView upload(const std::vector<std::int32_t>& values) {
    const TensorView& tensor = lists_.emplace_back(Tensor(DType::kI32, on_.device, {std::ssize(values)}));
    copy(tensor, TensorView::contiguous(values.data(), DType::kI32, {}, {std::ssize(values)}), on_.stream);
    return tensor;
  }

  // An all-to-all counts each rank's rows, places them, and packs them.
  void pack(const RowFormat& format, std::byte* rows) const {
    if (binning_.bins > 0) {
      Binning counting = binning_;
      counting.totals = counting.positions = nullptr;
      counting.counts = totals_;
      run_kernel(counting, on_);
      run_kernel(binning_, on_);
    }
    run_kernel(Packing{.format = format,
                       .input = Strided(input_),
                       .ids = binning_.ids,
                       .weights = Strided(weights_),
                       .tokens = tokens_,
                       .targets = binning_.bins > 0 ? top_k_ : 1,
                       .positions = binning_.positions,
                       .rows = rows},
               on_);
  }

  void sum(const TensorView& rows, int terms) const {
    run_kernel(Summation{.rows = Strided(rows),
                         .positions = binning_.positions,
                         .terms = terms,
                         .term_stride = tokens_,
                         .output = Strided(output_),
                         .tokens = tokens_,
                         .hidden = static_cast<int>(rows.shape[1])},
               on_);
  }

  Cost against_copy(Cost cost, std::int64_t moved, const std::function<void()>& work) const {
    const Tensor from(DType::kU8, on_.device, {moved / 2});
    const Tensor to(DType::kU8, on_.device, {moved / 2});
    const auto plain = [&] { machine_.plain_copy(to.view().data, from.view().data, to.bytes()); };
    const Timer timers[] = {machine_.record(work), machine_.record(plain)};
    const std::vector<double> times = interleaved_medians(timers, kPackingRounds);
    cost.time_us = times[0];
    cost.baseline_us = times[1];
    cost.target_us = 2 * times[1];
    return cost;
  }

  // What was packed, unpacked and summed is each token times the ranks that it went to.
  void check(double tolerance) const {
    const std::vector<float> input = download<float>(input_, on_.stream);
    const std::vector<float> output = download<float>(output_, on_.stream);
    const std::size_t hidden = input.size() / tokens_;
    for (int token = 0; token < tokens_; ++token) {
      double error = 0;
      double norm = 0;
      for (std::size_t i = token * hidden; i < (token + 1) * hidden; ++i) {
        const double wanted = input[i] * static_cast<double>(copies_[token]);
        error += (output[i] - wanted) * (output[i] - wanted);
        norm += wanted * wanted;
      }
      if (std::sqrt(error / norm) <= tolerance) continue;
      fail(ErrorCode::kDevice, "wrong result: token {} came back off by {:.3g} of its norm", token,
           std::sqrt(error / norm));
    }
  }

  const Machine& machine_;
  const KernelLaunch on_;
  const int tokens_;
  const int top_k_;
  const Tensor input_;
  const Tensor output_;
  const Tensor weights_;
  std::vector<int> copies_;  // of each token
  std::vector<Tensor> lists_;
  Binning binning_;
  std::int32_t* totals_ = nullptr;
};

}  // namespace

void measure_packing(const Machine& machine, const Shape& shape, DType dtype, TokenCounts token_counts,
                     Results& results) {
  constexpr std::pair<Payload, const char*> kPayloads[] = {
      {Payload::kPlain, "plain"}, {Payload::kFp8, "fp8"}, {Payload::kNvfp4, "nvfp4"}};
  for (const std::int64_t tokens : token_counts) {
    for (const Way way : {Way{"gather", 0}, Way{"8 ranks", 8}, Way{"32 ranks", 32}}) {
      const std::string error = error_of([&] {
        RankBatch batch(machine, shape, dtype, static_cast<int>(tokens), way.ranks);
        for (const auto& [payload, name] : kPayloads)
          batch.measure(payload, text("{}, {}", name, way.name), shape.name, results);
      });
      if (!error.empty()) results.add(Cost{.name = way.name, .shape = shape.name, .tokens = tokens, .error = error});
    }
  }
}

}  // namespace moiety::bench
