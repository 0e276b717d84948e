// The C interface gives a status in place of every exception, and takes the structs of other versions.
#include <cstring>
#include <map>
#include <thread>

#include "c_api/fixture.hpp"
#include "c_api/options.hpp"
#include "moiety/detail/fields.hpp"

namespace moiety::test {
namespace {

std::map<std::string, double> numbers_of(LoadOptions options) {
  std::map<std::string, double> numbers;
  detail::for_each_field(options, [&]<class T>(const char* name, const T& value, auto... /*rule*/) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) numbers[name] = static_cast<double>(value);
  });
  return numbers;
}

TEST(COptions, StartWithTheDefaultsOfCpp) {
  moiety_parallel parallel;
  moiety_parallel_init(&parallel, sizeof(parallel));
  moiety_options options;
  moiety_options_init(&options, sizeof(options));
  options.parallel = &parallel;
  EXPECT_EQ(numbers_of(c_api::from_c(&options)), numbers_of({}));
}

TEST_P(CInterface, TakesStructsFromEarlierAndLaterHeaders) {
  moiety_options_init(&options, offsetof(moiety_options, max_rank));
  options.backend = backend().c_str();
  options.max_rank = -5;  // past the end of what the earlier program has
  ASSERT_OK(make_experts());

  struct {
    moiety_batch known;
    std::int64_t added = -1;
  } later;
  moiety_batch_init(&later.known, sizeof(later));
  EXPECT_EQ(later.added, 0);
  ASSERT_OK(forward());
  later.known = batch;
  later.known.struct_size = sizeof(later);
  const Workspace workspace = tensors.workspace(1 << 24, device());
  ASSERT_OK(moiety_forward(layer.get(), &later.known, workspace.data, workspace.bytes, nullptr));
  later.added = 1;
  EXPECT_TRUE(fails(moiety_forward(layer.get(), &later.known, workspace.data, workspace.bytes, nullptr),
                    "batch: it sets a field", MOIETY_UNSUPPORTED));

  moiety_info info{.struct_size = offsetof(moiety_info, adapters), .max_adapters = -7};
  ASSERT_OK(moiety_describe(layer.get(), &info, nullptr, nullptr));
  EXPECT_EQ(info.max_adapters, -7);
  batch.struct_size = 0;
  EXPECT_TRUE(fails(forward(), "start it with its init function"));
}

TEST_P(CInterface, RefusesReservedFieldsThatAreSet) {
  config.reserved = 1;
  EXPECT_TRUE(fails(make_experts(), "config: it sets a field", MOIETY_UNSUPPORTED));
  config.reserved = 0;

  moiety_weights later = to_c(weights);
  later.shared.up.reserved = &later;
  moiety_layer* made = nullptr;
  EXPECT_TRUE(fails(moiety_layer_create(&config, &later, &options, &made), "shared.up: it sets", MOIETY_UNSUPPORTED));

  moiety_lora lora = loras_of(random_adapter(tensors, host_weights, 2, {Target::kUp}))[0];
  lora.reserved = &lora;
  EXPECT_TRUE(fails(moiety_adapter_check_finite(&lora, 1, nullptr), "loras: it sets", MOIETY_UNSUPPORTED));
}

TEST_P(CInterface, RefusesWhatItWouldOtherwiseIgnore) {
  EXPECT_TRUE(fails(make(moiety_experts_create, weights), "only routed and shared"));
  EXPECT_EQ(layer, nullptr);
  options.dtype = MOIETY_F16;
  EXPECT_TRUE(fails(make(moiety_layer_create, weights), "are for moiety_layer_load"));
  options.dtype = MOIETY_DEFAULT;
  config.activation = 99;
  EXPECT_TRUE(fails(make(moiety_layer_create, weights), "activation: expected 0 to 3, got 99"));
  config.activation = MOIETY_ACTIVATION_GELU;

  ASSERT_OK(make(moiety_layer_create, weights));
  batch.expert_map = batch.input;
  EXPECT_TRUE(fails(forward(), "for the experts alone"));
  ASSERT_OK(make_experts());
  batch.expert_map = {};
  batch.router_logits = batch.input;
  EXPECT_TRUE(fails(forward(), "no router"));
  EXPECT_TRUE(fails(moiety_route(layer.get(), &batch, nullptr, 0, nullptr), "no router"));
  EXPECT_TRUE(fails(moiety_adapter_load(layer.get(), 0, kModel, nullptr, nullptr, nullptr), "as tensors only"));
  batch.router_logits = {};
  batch.token_count_ranks = 1;
  EXPECT_TRUE(fails(forward(), "token_counts are for a whole layer"));
  batch.token_count_ranks = 0;
  batch.adapter_ids.data = &batch;
  EXPECT_TRUE(fails(forward(), "adapter_ids: a tensor has 1 to 4 axes, not 0"));
  batch.adapter_ids = {.dtype = 17, .ndim = 1};
  EXPECT_TRUE(fails(forward(), "adapter_ids: there is no dtype 17"));

  const moiety_lora once = loras_of(random_adapter(tensors, host_weights, 2, {Target::kUp}))[0];
  const moiety_lora twice[] = {once, once};
  EXPECT_TRUE(fails(moiety_adapter_copy(layer.get(), 0, twice, 2, nullptr, nullptr), "up is given twice"));
}

TEST(CErrors, NullArgumentsAreErrors) {
  moiety_layer* layer = nullptr;
  std::size_t bytes = 0;
  EXPECT_TRUE(fails(moiety_layer_load(nullptr, 1, nullptr, &layer), "folder: it is null"));
  EXPECT_TRUE(fails(moiety_layer_load(kModel, 1, nullptr, nullptr), "layer: it is null"));
  EXPECT_TRUE(fails(moiety_layer_create(nullptr, nullptr, nullptr, &layer), "it is null"));
  EXPECT_TRUE(fails(moiety_forward(nullptr, nullptr, nullptr, 0, nullptr), "layer: it is null"));
  EXPECT_TRUE(fails(moiety_workspace_bytes(nullptr, 1, &bytes), "layer: it is null"));
  EXPECT_TRUE(fails(moiety_adapter_unload(nullptr, 0, nullptr), "layer: it is null"));
  EXPECT_TRUE(fails(moiety_adapter_check_finite(nullptr, 1, nullptr), "loras: it is null"));
  EXPECT_TRUE(fails(moiety_register_backend(nullptr), "backend: it is null"));
  moiety_layer_destroy(nullptr);
}

TEST(CErrors, EachThreadHasItsOwnMessage) {
  moiety_layer* layer = nullptr;
  const moiety_status status = moiety_layer_load("here", 0, nullptr, &layer);
  std::thread([&] {
    EXPECT_TRUE(fails(moiety_layer_load("there", 0, nullptr, &layer), "there: ", MOIETY_BAD_FILE));
  }).join();
  EXPECT_TRUE(fails(status, "here: ", MOIETY_BAD_FILE));
  EXPECT_FALSE(fails(status, "there: ", MOIETY_BAD_FILE));
}

}  // namespace
}  // namespace moiety::test
