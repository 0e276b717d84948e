// Lets the processes of a distributed layer find out whether they loaded the same checkpoint.
//
// Processes that read the very same files have equal identities, and need do no more. Others compare fingerprints of
// their copies. layer/distributed/parallel_checkpoint.cpp divides that work among them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/fingerprint.hpp"
#include "formats/model/stored_model.hpp"
#include "moiety/quantize.hpp"

namespace moiety::formats {

/// The layer is seen as parts: one for each routed expert, and a last one for all its other tensors.
class CheckpointFiles {
 public:
  CheckpointFiles(const std::filesystem::path& folder, int index, std::optional<QuantizeOptions> quantize);

  /// Load the layer through this, so that what is compared is the version of the files that was read.
  StoredModel& stored() { return stored_; }

  int experts() const { return model_.experts; }
  /// Lines of "name: value" for what decides how the tensors are read.
  std::string conventions() const;
  /// After the load, it is equal in two processes only if they read one version of the same files, on one machine.
  Fingerprint identity() const;

  /// Hashes every byte of a part. This and `sample` give 0 if the folder lacks a shard of the part, as when a process
  /// has downloaded only its own experts.
  Fingerprint fingerprint(int part, int threads);
  /// Hashes a few bytes from the middle of each of a part's tensors.
  Fingerprint sample(int part);
  /// The samples of these experts and of the last part, with the conventions.
  Fingerprint sample_of(std::span<const int> experts);

 private:
  /// A tensor, or an expert's share of one that stacks all experts.
  struct Piece {
    BlockTensor tensor;
    bool stacked = false;
  };

  template <class Hash>
  Fingerprint sum_over(int part, Hash hash);

  int index_;
  std::optional<QuantizeOptions> quantize_;
  StoredModel stored_;
  const Folder& files_;
  const ModelSpec& model_;
  TensorFolder& folder_;
  std::vector<std::string> shards_;  // that hold tensors of the layer
  std::vector<std::string> missing_;
  std::vector<std::vector<Piece>> parts_;
};

}  // namespace moiety::formats
