#include <algorithm>
#include <cstdio>
#include <map>
#include <utility>

#include "c_api/convert.hpp"
#include "c_api/growable.hpp"
#include "c_api/handle.hpp"
#include "core/fork.hpp"
#include "moiety/inspect.hpp"

using namespace moiety;
using namespace moiety::c_api;

namespace {

static_assert(MOIETY_TARGET_LATENT_OUT == static_cast<int>(Target::kLatentOut));

constexpr const char* kTensorsOnly = "which take adapters as tensors only";

// A moiety_lora has no field for the layer that it was read for (see AdapterOrigin). So this keeps that for each live
// moiety_host_adapter, under the address of its array and of each A, and finds it when the caller passes them back.
class Origins {
 public:
  static Origins& instance() {
    return process_wide([] { return Origins(); });
  }

  void set(const void* a, std::shared_ptr<const AdapterOrigin> origin) {
    const std::lock_guard lock(mutex_);
    origin != nullptr ? void(by_address_[a] = std::move(origin)) : void(by_address_.erase(a));
  }
  std::shared_ptr<const AdapterOrigin> find(const void* a) {
    const std::lock_guard lock(mutex_);
    const auto found = by_address_.find(a);
    return found == by_address_.end() ? nullptr : found->second;
  }

 private:
  BriefMutex mutex_;
  std::map<const void*, std::shared_ptr<const AdapterOrigin>> by_address_;
};

struct OwnedAdapter : moiety_host_adapter {
  explicit OwnedAdapter(HostAdapter read) : moiety_host_adapter{}, source(std::move(read)) {
    for (int target = 0; target < kTargets; ++target) {
      const Lora& lora = source.targets[target];
      if (!lora.defined()) continue;
      entries[count++] = {target, lora.scale, to_c(lora.a), to_c(lora.b)};
      if (lora.a.data != nullptr) Origins::instance().set(lora.a.data, source.origin);
    }
    loras = entries.data();
    Origins::instance().set(loras, source.origin);  // for a part that has no factors
  }
  OwnedAdapter(const OwnedAdapter&) = delete;
  OwnedAdapter& operator=(const OwnedAdapter&) = delete;
  ~OwnedAdapter() {
    Origins::instance().set(entries.data(), nullptr);
    for (const moiety_lora& lora : entries) Origins::instance().set(lora.a.data, nullptr);
  }

  HostAdapter source;
  std::array<moiety_lora, kTargets> entries{};
};

Adapter to_adapter(const moiety_lora* loras, std::size_t count) {
  Adapter adapter = from_c(loras, count);
  adapter.origin = Origins::instance().find(loras);
  for (std::size_t i = 0; i < count && adapter.origin == nullptr; ++i) {
    adapter.origin = Origins::instance().find(loras[i].a.data);
  }
  return adapter;
}

moiety_adapter_options read_options(const moiety_adapter_options* given) {
  moiety_adapter_options defaults;
  moiety_adapter_options_init(&defaults, sizeof(defaults));
  return given == nullptr ? defaults : read_struct(given, "options", moiety_adapter_options_init);
}

AdapterLayout layout_of(const moiety_adapter_options& options) {
  check_reserved(options, "options");
  return {to_optional_enum<AdapterLayout::Orientation>(options.orientation, "orientation"),
          to_optional_enum<AdapterLayout::Columns>(options.columns, "columns"),
          to_optional_enum<AdapterLayout::GateUp>(options.gate_up, "gate_up"),
          to_optional_enum<AdapterLayout::PairOrder>(options.pair_order, "pair_order")};
}

void tell(const moiety_adapter_options& options, const std::vector<std::string>& notes) {
  for (const std::string& note : notes) {
    if (options.note != nullptr) {
      options.note(options.note_user, note.c_str());
    } else {
      std::fprintf(stderr, "moiety: note: %s\n", note.c_str());
    }
  }
}

}  // namespace

void moiety_adapter_options_init(moiety_adapter_options* options, size_t struct_size) {
  write_struct(options, struct_size,
               {.orientation = MOIETY_DEFAULT,
                .columns = MOIETY_DEFAULT,
                .gate_up = MOIETY_DEFAULT,
                .pair_order = MOIETY_DEFAULT});
}

moiety_status moiety_adapter_load(moiety_layer* layer, int32_t slot, const char* folder,
                                  const moiety_adapter_options* options, moiety_stream stream, int32_t* id) {
  return guarded([&] {
    const moiety_adapter_options chosen = read_options(options);
    const std::optional<int> wanted = slot == MOIETY_DEFAULT ? std::nullopt : std::optional(slot);
    const LoadedAdapter loaded =
        whole_layer(layer, kTensorsOnly).load_adapter(required(folder, "folder"), wanted, layout_of(chosen), {stream});
    if (id != nullptr) *id = loaded.id;
    tell(chosen, loaded.notes);
  });
}

moiety_status moiety_adapter_read(const moiety_layer* layer, const char* folder, const moiety_adapter_options* options,
                                  moiety_host_adapter** adapter) {
  return guarded([&] {
    *required(adapter, "adapter") = nullptr;
    const moiety_adapter_options chosen = read_options(options);
    HostAdapter read = whole_layer(layer, kTensorsOnly).read_adapter(required(folder, "folder"), layout_of(chosen));
    tell(chosen, read.notes);
    *adapter = new OwnedAdapter(std::move(read));
  });
}

void moiety_host_adapter_destroy(moiety_host_adapter* adapter) { delete static_cast<OwnedAdapter*>(adapter); }

moiety_status moiety_adapter_copy(moiety_layer* layer, int32_t slot, const moiety_lora* loras, size_t count,
                                  moiety_stream stream, int32_t* id) {
  return guarded([&] {
    if (slot == MOIETY_DEFAULT) {
      slot = pool_of(layer).load(to_adapter(loras, count), {stream});
    } else {
      pool_of(layer).replace(slot, to_adapter(loras, count), {stream});
    }
    if (id != nullptr) *id = slot;
  });
}

moiety_status moiety_adapter_attach(moiety_layer* layer, int32_t id, const moiety_lora* loras, size_t count,
                                    moiety_stream stream) {
  return guarded([&] { pool_of(layer).attach(id, to_adapter(loras, count), {stream}); });
}

moiety_status moiety_adapter_unload(moiety_layer* layer, int32_t id, moiety_stream stream) {
  return guarded([&] { pool_of(layer).unload(id, {stream}); });
}

moiety_status moiety_adapter_ids(moiety_layer* layer, int32_t* ids, size_t capacity, size_t* count) {
  return guarded([&] {
    required(count, "count");
    const std::vector<int> in_use = pool_of(layer).ids();
    if (capacity > 0) std::copy_n(in_use.begin(), std::min(capacity, in_use.size()), required(ids, "ids"));
    *count = in_use.size();
  });
}

moiety_status moiety_adapter_bytes(moiety_layer* layer, const moiety_lora* loras, size_t count, size_t* bytes) {
  return guarded([&] { *required(bytes, "bytes") = pool_of(layer).bytes_for(to_adapter(loras, count)); });
}

moiety_status moiety_adapter_check_finite(const moiety_lora* loras, size_t count, moiety_stream stream) {
  return guarded([&] { check_finite(to_adapter(loras, count), {stream}); });
}

moiety_status moiety_inspect(const char* folder, const char* model, const moiety_adapter_options* options,
                             const char** json) {
  return guarded([&] {
    thread_local std::string report;
    *required(json, "json") = nullptr;
    report =
        inspect(required(folder, "folder"), {model == nullptr ? "" : model, layout_of(read_options(options))}).json;
    *json = report.c_str();
  });
}
