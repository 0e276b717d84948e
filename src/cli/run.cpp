#include "cli/run.hpp"

#include <algorithm>
#include <ostream>

#include "cli/output.hpp"
#include "core/text.hpp"
#include "formats/io/safetensors.hpp"

namespace moiety::cli {
namespace {

using formats::bad_file;

// A token's output does not depend on its batch, so a long input runs in pieces, with a bounded workspace.
constexpr std::int64_t kTokensAtOnce = 16384;

Tensor hidden_states_of(const formats::SafetensorsFile& file, const RunRequest& request) {
  const formats::StoredTensor& stored = file.at("hidden_states");
  const formats::StoredView view = stored.float_view();
  if (stored.shape.size() != 2)
    bad_file(request.input, "hidden_states has shape {}; expected [T, H]", shape_text(view));
  return stored.read();
}

// The ids are checked here on the host, since on a GPU a bad id gives NaN and raises only in a later call.
Tensor adapter_ids_of(const formats::SafetensorsFile& file, std::int64_t tokens, const RunRequest& request) {
  const std::int64_t adapters = std::ssize(request.adapters);
  Tensor ids(DType::kI64, Device{}, {tokens});
  const std::span values(static_cast<std::int64_t*>(ids.view().data), tokens);
  const formats::StoredTensor* stored = file.find("adapter_ids");
  if (stored == nullptr) {
    if (adapters > 1) {
      bad_file(request.input, "has no adapter_ids to say which of the {} adapters each token uses", adapters);
    }
    std::ranges::fill(values, adapters - 1);
    return ids;
  }
  if (stored->dtype != "I32" && stored->dtype != "I64") {
    bad_file(request.input, "adapter_ids has dtype {}; expected I32 or I64", stored->dtype);
  }
  if (stored->view().ndim != 1 || stored->view().shape[0] != tokens) {
    bad_file(request.input, "adapter_ids has shape {}; expected [{}], an id for each token", shape_text(stored->view()),
             tokens);
  }
  stored->view().copy_to(ids);
  const auto bad = std::ranges::find_if(values, [&](std::int64_t id) { return id < -1 || id >= adapters; });
  if (bad != values.end()) {
    bad_file(request.input, "adapter_ids[{}] is {}, which is out of range: {}", bad - values.begin(), *bad,
             adapters == 0 ? "no --adapter was given"
                           : text("the --adapter flags give ids 0 to {}, and -1 is none", adapters - 1));
  }
  return ids;
}

Tensor forward(Layer& layer, const TensorView& hidden_states, const TensorView& ids) {
  const std::int64_t tokens = hidden_states.shape[0];
  const std::int64_t hidden = hidden_states.shape[1];
  Tensor output(hidden_states.dtype, Device{}, {tokens, hidden});
  const Tensor rows(hidden_states.dtype, layer.device(), {std::min(tokens, kTokensAtOnce), hidden});
  const Tensor row_ids(ids.dtype, layer.device(), {std::min(tokens, kTokensAtOnce)});
  for (std::int64_t begin = 0; begin < tokens; begin += kTokensAtOnce) {
    const std::int64_t count = std::min(tokens - begin, kTokensAtOnce);
    const TensorView piece = rows.view().slice(0, 0, count);
    const LayerBatch batch{.input = piece, .adapters = {.ids = row_ids.view().slice(0, 0, count)}, .output = piece};
    copy(batch.input, hidden_states.slice(0, begin, count));
    copy(batch.adapters.ids, ids.slice(0, begin, count));
    layer.forward(batch);
    copy(output.view().slice(0, begin, count), batch.output);
  }
  return output;
}

}  // namespace

void run(const RunRequest& request, std::ostream& notes) {
  if (request.adapters.size() > kMaxAdapters) {
    fail(ErrorCode::kInvalidArgument, "--adapter: at most {} can be loaded, and {} were given", kMaxAdapters,
         request.adapters.size());
  }
  refuse_output_over_input(request);
  const formats::SafetensorsFile input(request.input);
  const Tensor hidden_states = hidden_states_of(input, request);
  const Tensor ids = adapter_ids_of(input, hidden_states.view().shape[0], request);
  input.file().check_unchanged();

  LoadOptions options = request.options;
  options.max_adapters = static_cast<int>(request.adapters.size());
  Layer layer = Layer::load(request.model, request.layer, options);
  const std::int64_t hidden = layer.weights().router.weight.shape[1];
  if (hidden_states.view().shape[1] != hidden) {
    bad_file(request.input, "hidden_states has shape {}, but the model's hidden size is {}", shape_text(hidden_states),
             hidden);
  }
  for (const std::filesystem::path& adapter : request.adapters) {
    for (const std::string& note : layer.load_adapter(adapter, {}, request.layout).notes) {
      notes << "moiety: note: " << note << '\n';
    }
  }

  const Tensor output = forward(layer, hidden_states, ids);
  const formats::NamedTensor named{"output", output};
  formats::write_safetensors(request.output, {&named, 1});
}

}  // namespace moiety::cli
