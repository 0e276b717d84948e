#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>

#include "core/exchange.hpp"
#include "core/fork.hpp"
#include "core/threads.hpp"

namespace moiety {
namespace {

constexpr int kRun = RowFormat::kFp8Group;  // values that are held at once

template <class Visit>
void with_constant(DType dtype, Visit visit) {
  if (dtype == DType::kBF16) return visit(std::integral_constant<DType, DType::kBF16>());
  if (dtype == DType::kF16) return visit(std::integral_constant<DType, DType::kF16>());
  visit(std::integral_constant<DType, DType::kF32>());
}

// Consecutive values of one row, and zeros past its end.
struct Run {
  int first;
  int count;
  std::array<float, kRun> values{};

  Run(int its_first, int hidden) : first(its_first), count(std::min(kRun, hidden - its_first)) {}

  void read(const Strided& from, std::int64_t row) {
    with_constant(from.dtype, [&](auto dtype) {
      for (int i = 0; i < count; ++i) values[i] = load_float(from.data, dtype, from.offset(row, first + i));
    });
  }
  void add(const Strided& from, std::int64_t row, float weight) {
    with_constant(from.dtype, [&](auto dtype) {
      for (int i = 0; i < count; ++i) values[i] += weight * load_float(from.data, dtype, from.offset(row, first + i));
    });
  }
  void write(const Strided& to, std::int64_t row, float weight = 1) const {
    with_constant(to.dtype, [&](auto dtype) {
      for (int i = 0; i < count; ++i) store_float(to.data, dtype, to.offset(row, first + i), weight * values[i]);
    });
  }
  std::uint32_t largest(int begin = 0, int length = kRun) const {
    std::uint32_t bits = 0;
    for (int i = begin; i < begin + length; ++i) bits = std::max(bits, magnitude_bits(values[i]));
    return bits;
  }
};

void encode_fp8(const RowFormat& format, const Run& run, std::byte* row) {
  const float scale = fp8_scale(run.largest());
  format.field<float>(row, 0, format.scales)[run.first / kRun] = scale;
  for (int i = 0; i < run.count; ++i) row[run.first + i] = std::byte{to_e4m3(run.values[i] / scale)};
}

void encode_fp4(const RowFormat& format, const Run& run, float row_scale, std::byte* row) {
  for (int begin = 0; begin < run.count; begin += RowFormat::kFp4Group) {
    const Fp4Scale scale(run.largest(begin, RowFormat::kFp4Group), row_scale);
    row[format.scales + (run.first + begin) / RowFormat::kFp4Group] = std::byte{scale.code};
    for (int i = begin; i < std::min(begin + RowFormat::kFp4Group, run.count); i += 2) {
      row[(run.first + i) / 2] =
          static_cast<std::byte>(scale.encode(run.values[i]) | scale.encode(run.values[i + 1]) << 4);
    }
  }
}

void encode(const Packing& packing, int token, float weight, std::byte* row) {
  const RowFormat& format = packing.format;
  const auto for_each_run = [&](auto visit) {
    for (int first = 0; first < format.hidden; first += kRun) {
      Run run(first, format.hidden);
      run.read(packing.input, token);
      visit(run);
    }
  };
  if (format.payload == Payload::kPlain) {
    const Strided values(TensorView::contiguous(row, format.dtype, {}, {1, format.hidden}));
    for_each_run([&](const Run& run) { run.write(values, 0, weight); });
  } else if (format.payload == Payload::kFp8) {
    for_each_run([&](const Run& run) { encode_fp8(format, run, row); });
  } else {
    std::uint32_t largest = 0;
    for_each_run([&](const Run& run) { largest = std::max(largest, run.largest()); });
    const float row_scale = *format.field<float>(row, 0, format.row_scale) = fp4_row_scale(largest);
    for_each_run([&](const Run& run) { encode_fp4(format, run, row_scale, row); });
  }
}

void pack_token(const Packing& packing, int token) {
  const RowFormat& format = packing.format;
  const std::byte* encoded = nullptr;
  for (int target = 0; target < packing.targets; ++target) {
    const int position = packing.position(token, target);
    if (position < 0) continue;
    auto* row = format.field<std::byte>(packing.rows, position, 0);
    if (encoded != nullptr && !packing.weighted) {
      std::memcpy(row, encoded, format.bytes);
      continue;
    }
    encode(packing, token, packing.weighted ? packing.weights.value(token, target) : 1, row);
    for (int part = 0; part <= format.top_k; ++part) packing.label(position, token, part);
    encoded = row;
  }
}

float decode(const RowFormat& format, std::byte* row, int column) {
  const auto* bytes = format.field<std::uint8_t>(row, 0, 0);
  if (format.payload == Payload::kFp8) {
    return from_e4m3(bytes[column]) * format.field<float>(row, 0, format.scales)[column / RowFormat::kFp8Group];
  }
  const float scale = from_e4m3(bytes[format.scales + column / RowFormat::kFp4Group]);
  return from_e2m1(bytes[column / 2] >> column % 2 * 4) * (scale * *format.field<float>(row, 0, format.row_scale));
}

void sum_token(const Summation& sum, int token) {
  bool empty = true;
  bool overflowed = false;
  for (int term = 0; term < sum.terms; ++term) {
    empty = empty && sum.position(token, term) == kNone;
    overflowed = overflowed || sum.position(token, term) == kOverflow;
  }
  if (empty && sum.skips_empty) return;
  for (int first = 0; first < sum.hidden; first += kRun) {
    Run run(first, sum.hidden);
    for (int term = 0; term < sum.terms; ++term) {
      const int position = sum.position(token, term);
      if (position >= 0) run.add(sum.rows, position, sum.weights ? sum.weights.value(token, term) : 1);
    }
    if (sum.addend) run.add(sum.addend, token, 1);
    run.write(sum.output, token, overflowed ? NAN : 1);
  }
}

class HostKernels final : public ExchangeKernels {
 public:
  void run(const Assignment& assignment, const KernelLaunch& /*on*/) const override {
    // On the host the ids are already checked.
    for (int pair = 0; pair < assignment.tokens * assignment.top_k; ++pair) assignment.assign(pair);
  }

  void run(const Binning& binning, const KernelLaunch& on) const override {
    cpu::parallel_for(on.threads, binning.bins, [&](int bin) {
      const int start = binning.start_of(bin);
      int taken = 0;
      for (int token = 0; token < binning.tokens; ++token) {
        const Binning::Choices choices = binning.choices(token, bin);
        binning.write(token, choices, start, taken);
        taken += std::popcount(choices.placed);
      }
      if (binning.counts != nullptr) binning.counts[bin] = std::min(taken, binning.capacity);
      if (taken > binning.capacity) report(binning.faults, kOverCapacity);
    });
  }

  void run(const Packing& packing, const KernelLaunch& on) const override {
    cpu::parallel_for(on.threads, packing.tokens, [&](int token) { pack_token(packing, token); });
    for (int bin = 0; bin < packing.bins; ++bin) {
      for (int row = bin * packing.capacity + packing.count(bin); row < (bin + 1) * packing.capacity; ++row) {
        for (int part = 0; part <= packing.format.top_k; ++part) packing.label(row, kNone, part);
      }
    }
  }

  void run(const Unpacking& unpacking, const KernelLaunch& on) const override {
    const RowFormat& format = unpacking.format;
    cpu::parallel_for(on.threads, unpacking.count, [&](std::int64_t index) {
      auto* row = format.field<std::byte>(unpacking.rows, index, 0);
      const int* ids = format.field<int>(row, 0, format.ids);
      if (std::all_of(ids, ids + format.top_k, [](int id) { return id < 0; })) return;
      for (int first = 0; first < format.hidden; first += kRun) {
        Run run(first, format.hidden);
        for (int i = 0; i < run.count; ++i) run.values[i] = decode(format, row, first + i);
        run.write(unpacking.output, index);
      }
    });
  }

  void run(const Summation& summation, const KernelLaunch& on) const override {
    cpu::parallel_for(on.threads, summation.tokens, [&](int token) { sum_token(summation, token); });
  }
};

}  // namespace

const ExchangeKernels& host_exchange_kernels() {
  return process_wide([] { return HostKernels(); });
}

}  // namespace moiety
