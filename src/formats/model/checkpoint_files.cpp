#include "formats/model/checkpoint_files.hpp"

#include <algorithm>
#include <atomic>
#include <fstream>

#include "core/cut.hpp"
#include "formats/io/in_parallel.hpp"
#include "formats/model/quantized/rounding.hpp"

namespace moiety::formats {
namespace {

constexpr std::int64_t kChunkBytes = 1 << 20;
constexpr std::int64_t kSampleBytes = 256;

// A random id that Linux draws at each boot. It tells two machines apart, whose device and inode numbers may coincide.
std::string boot_id() {
  std::string id;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), id);
  return id;
}

std::string bytes_of(const StoredTensor& tensor, std::int64_t begin, std::int64_t count) {
  return tensor.source->read(tensor.offset + begin, count);
}

const ModelSpec& with_moe_layer(StoredModel& stored, int index) {
  stored.spec().require_moe(index);
  return stored.spec();
}

}  // namespace

CheckpointFiles::CheckpointFiles(const std::filesystem::path& folder, int index,
                                 std::optional<QuantizeOptions> quantize)
    : index_(index),
      quantize_(quantize),
      stored_(folder),
      files_(stored_.folder()),
      model_(with_moe_layer(stored_, index)),
      folder_(stored_.tensors()),
      parts_(model_.experts + 1) {
  for (const BlockTensor& tensor : stored_.block(index)) {
    const std::string& shard = folder_.index().find(tensor.name)->second;
    if (std::ranges::count(shards_, shard) == 0) shards_.push_back(shard);
    const std::optional<ModuleName> parsed = parse_module(tensor.role);
    if (!parsed || !parsed->module.is_routed() || parsed->module.expert >= experts()) {
      parts_.back().push_back({tensor});
    } else if (parsed->module.expert != kAllExperts) {
      parts_[parsed->module.expert].push_back({tensor});
    } else {
      for (int expert = 0; expert < experts(); ++expert) parts_[expert].push_back({tensor, true});
    }
  }
  std::ranges::copy_if(shards_, std::back_inserter(missing_),
                       [&](const std::string& shard) { return !std::filesystem::exists(files_ / shard); });
}

std::string CheckpointFiles::conventions() const {
  return text(
      "checkpoint's family: {}\nlayer: {}\nquant_method: {}\nits rule for zero points: {}\nscales that divide: "
      "{}\ngroup_size: {}\n",
      model_.family->name, index_, model_.quantization.method, static_cast<int>(model_.quantization.zero_rule),
      model_.quantization.scales_divide, quantize_ ? group_size_of(*quantize_) : 0);
}

Fingerprint CheckpointFiles::identity() const {
  std::string identity = boot_id();
  for (const std::string& shard : shards_) identity += text("\n{}", files_.version_of(shard));
  return fingerprint_of(identity);
}

template <class Hash>
Fingerprint CheckpointFiles::sum_over(int part, Hash hash) {
  Fingerprint sum = 0;
  for (const auto& [piece, stacked] : parts_[part]) {
    const auto [name, role] = piece;
    if (std::ranges::count(missing_, folder_.index().find(name)->second) > 0) return 0;
    const StoredTensor& tensor = folder_.at(name);
    const std::int64_t size = tensor.bytes;
    const Range range = stacked ? Cut{part, experts()}.of(size) : Range{0, size};
    sum += hash(tensor, range, fingerprint_of(text("{} {} {}", role, tensor.dtype, size)));
  }
  return sum;
}

Fingerprint CheckpointFiles::fingerprint(int part, int threads) {
  return sum_over(part, [&](const StoredTensor& tensor, Range range, Fingerprint key) {
    std::atomic<Fingerprint> sum = key;
    in_parallel(ceil_div(range.count, kChunkBytes), threads, [&](std::int64_t chunk) {
      const std::int64_t done = chunk * kChunkBytes;
      sum += fingerprint_of(bytes_of(tensor, range.begin + done, std::min(kChunkBytes, range.count - done)),
                            mix(key, chunk));
    });
    return sum.load();
  });
}

Fingerprint CheckpointFiles::sample(int part) {
  return sum_over(part, [&](const StoredTensor& tensor, Range range, Fingerprint key) {
    const std::int64_t count = std::min(kSampleBytes, range.count);
    return fingerprint_of(bytes_of(tensor, range.begin + (range.count - count) / 2, count), key);
  });
}

Fingerprint CheckpointFiles::sample_of(std::span<const int> experts) {
  Fingerprint sum = fingerprint_of(conventions(), sample(model_.experts));
  for (const int expert : experts) sum = mix(sum, sample(expert));
  return sum;
}

}  // namespace moiety::formats
