// Files that change while they are read give one version of them, or an error.
#include <atomic>
#include <fstream>
#include <thread>

#include "formats/drafts.hpp"
#include "formats/io/safetensors.hpp"
#include "formats/model/checkpoint_files.hpp"
#include "formats/model/layer_spec.hpp"

namespace moiety::test {
namespace {

void save_by_rename(const fs::path& file, const std::string& bytes) {
  std::ofstream(file.parent_path() / "draft", std::ios::binary) << bytes;
  fs::rename(file.parent_path() / "draft", file);
}

// Two steps of a training, with other values and another alpha.
class RewriteTest : public testing::Test {
 protected:
  RewriteTest() {
    fs::create_directory(live);
    for (auto& [name, factor] : next.tensors) fill(factor, 0.25);
    next.set(R"("lora_alpha": 3)");
    // The order in which files were saved shows in their times, which may be coarse.
    write_bytes(live / kConfig, read_bytes(source / kConfig));
    std::this_thread::sleep_for(std::chrono::milliseconds(15));
    write_bytes(live / kTensors, read_bytes(source / kTensors));
    opened = formats::open_adapter(live, layer.spec->model, {});
  }

  LoadedFactors read() { return formats::read_layer_of(*opened, *layer.spec); }
  testing::AssertionResult is_refused(const std::string& file) {
    return refused({file, "changed while it was being read"}, [&] { read(); });
  }

  const fs::path source = adapter_of("qwen3_moe", "per_expert_r5");
  const LoadedLayer layer = load_model(model_of("qwen3_moe"));
  const Scratch scratch;
  const fs::path live = scratch / "live";
  Draft next{source};
  std::shared_ptr<formats::StoredAdapter> opened;
};

TEST_F(RewriteTest, AFileThatIsCutShortIsAnError) {
  fs::resize_file(live / kTensors, 100);
  EXPECT_TRUE(is_refused(kTensors));
}

TEST_F(RewriteTest, AWriteInPlaceIsAnError) {
  std::fstream(live / kTensors, std::ios::in | std::ios::out).seekp(-4, std::ios::end) << "abcd";
  EXPECT_TRUE(is_refused(kTensors));
}

TEST_F(RewriteTest, ACopyThatKeepsTheSizeAndTheTimeIsAnError) {
  const fs::file_time_type time = fs::last_write_time(live / kTensors);
  std::this_thread::sleep_for(std::chrono::milliseconds(15));
  write_bytes(live / kTensors, read_bytes(live / kTensors));
  fs::last_write_time(live / kTensors, time);
  EXPECT_TRUE(is_refused(kTensors));
}

TEST_F(RewriteTest, NewWeightsThatAreRenamedIntoPlaceLeaveTheOldOnesWhole) {
  save_by_rename(live / kTensors, read_bytes(next.save() / kTensors));
  EXPECT_TRUE(same_updates(read(), load_factors(source)));
}

TEST_F(RewriteTest, AConfigThatFollowsTheWeightsIsAnError) {
  save_by_rename(live / kConfig, read_bytes(next.save() / kConfig));
  EXPECT_TRUE(is_refused(kConfig));
}

TEST_F(RewriteTest, AFolderThatIsReplacedStaysWhole) {
  fs::rename(live, scratch / "old");
  fs::copy(next.save(), live);
  EXPECT_TRUE(same_updates(read(), load_factors(source)));
}

TEST(RewriteOfACheckpoint, ATensorThatIsGoneIsAnError) {
  const Scratch folder(model_of("qwen3_moe"));
  const formats::SafetensorsFile file(folder / "model.safetensors");
  fs::resize_file(folder / "model.safetensors", 0);
  EXPECT_TRUE(refused({"model.safetensors", "changed"}, [&] { file.at(kBlock + "gate.weight").read(); }));
}

TEST(RewriteOfACheckpoint, RanksCompareTheVersionThatTheyLoaded) {
  Draft next(model_of("qwen3_moe"));
  for (auto& [name, weight] : next.tensors) fill(weight, 0.25);
  const std::string next_bytes = read_bytes(next.save() / "model.safetensors");
  const Scratch live(model_of("qwen3_moe"));
  std::this_thread::sleep_for(std::chrono::milliseconds(15));  // so that the tensors are clearly the newer file
  write_bytes(live / "model.safetensors", read_bytes(live / "model.safetensors"));
  const auto load = [&](formats::CheckpointFiles& files) {
    return formats::load_layer({.folder = live.path(), .opened = &files.stored(), .index = 1});
  };

  formats::CheckpointFiles early(live.path(), 1, {});
  formats::CheckpointFiles twin(live.path(), 1, {});
  save_by_rename(live / "model.safetensors", next_bytes);
  formats::CheckpointFiles late(live.path(), 1, {});
  EXPECT_TRUE(same_weights(load(early), load_model(model_of("qwen3_moe"))));
  EXPECT_TRUE(same_weights(load(late), load_model(next.save())));
  EXPECT_EQ(early.identity(), twin.identity());
  EXPECT_NE(early.identity(), late.identity());
  EXPECT_NE(early.fingerprint(0, 1), late.fingerprint(0, 1));

  write_bytes(live / "model.safetensors", next_bytes);
  EXPECT_TRUE(refused({"model.safetensors", "changed while it was being read"}, [&] { load(late); }));
}

TEST(RewriteOfACheckpoint, LoadsBesideAWriterGiveOneVersionOrAnError) {
  Draft first(model_of("qwen3_moe"));
  Draft second(model_of("qwen3_moe"));
  for (auto& [name, weight] : second.tensors) fill(weight, 0.25);
  const LoadedLayer layers[] = {load_model(first.save()), load_model(second.save())};
  const std::string files[] = {read_bytes(first.save() / "model.safetensors"),
                               read_bytes(second.save() / "model.safetensors")};
  const Scratch live(first.save());
  std::atomic<bool> writing = true;
  const std::jthread writer([&] {
    for (int step = 0; step < 20; ++step) {
      std::ofstream(live / "model.safetensors", std::ios::binary) << files[step % 2];
      std::this_thread::sleep_for(std::chrono::milliseconds(2 * step));
    }
    writing = false;
  });
  int loads = 0;
  while (writing || loads == 0) {
    try {
      const LoadedLayer layer = load_model(live.path());
      ++loads;
      ASSERT_TRUE(same_weights(layer, layers[0]) || same_weights(layer, layers[1]));
    } catch (const Error& error) {
      ASSERT_EQ(error.code(), ErrorCode::kBadFile) << error.what();
    }
  }
}

}  // namespace
}  // namespace moiety::test
