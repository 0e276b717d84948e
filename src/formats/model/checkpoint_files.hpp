// The files of one layer of a checkpoint, for ranks to compare.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/fingerprint.hpp"
#include "formats/io/tensor_folder.hpp"
#include "formats/model/model_spec.hpp"
#include "moiety/quantize.hpp"

namespace moiety::formats {

/// The layer is seen as parts: one for each routed expert, and a last one for all its other tensors.
class CheckpointFiles {
 public:
  /// Make it before the layer is read, and call `check_unchanged` after.
  CheckpointFiles(const std::filesystem::path& folder, int index, std::optional<QuantizeOptions> quantize);

  int experts() const { return model_.experts; }
  /// Lines of "name: value" for what decides how the tensors are read.
  std::string conventions() const;
  /// Equal in two processes only if they see one version of the same files, on the same machine.
  Fingerprint identity() const { return identity_; }
  /// Throws if a file has been written to or replaced, so that what was read may not be what is compared.
  void check_unchanged() const;

  /// Of every byte of a part. Both give 0 where this copy lacks its tensors, as one with a rank's own shards may.
  Fingerprint fingerprint(int part, int threads);
  /// Of a few bytes from the middle of each of a part's tensors.
  Fingerprint sample(int part);
  /// The samples of these experts and of the last part, with the conventions.
  Fingerprint sample_of(std::span<const int> experts);

 private:
  /// A tensor, or an expert's share of one that stacks all experts.
  struct Piece {
    std::string_view name;
    bool stacked = false;
  };

  Fingerprint take_identity() const;
  template <class Hash>
  Fingerprint sum_over(int part, Hash hash);

  std::filesystem::path path_;
  int index_;
  std::optional<QuantizeOptions> quantize_;
  Folder files_;
  ModelSpec model_;
  TensorFolder folder_;
  std::vector<std::string> shards_;  // that hold tensors of the layer
  std::vector<std::string> missing_;
  std::vector<std::vector<Piece>> parts_;
  Fingerprint identity_ = 0;
};

}  // namespace moiety::formats
