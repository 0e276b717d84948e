// JSON, safetensors and shard indexes, untidy or broken.
#include <sys/resource.h>
#include <sys/stat.h>

#include <cmath>
#include <csignal>
#include <ctime>
#include <nlohmann/json.hpp>

#include "formats/drafts.hpp"
#include "formats/io/limits.hpp"
#include "formats/io/safetensors.hpp"
#include "moiety/detail/checkpoint.hpp"

namespace moiety::test {
namespace {

using formats::integer_of;
using formats::member;
using formats::NamedTensor;
using formats::number_of;
using formats::SafetensorsFile;
using formats::write_safetensors;

const std::string kLfsPointer = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 12345\n";
const std::string kIndex = "model.safetensors.index.json";

TEST(JsonTest, ReadsWhatPythonAndEditorsWrite) {
  const auto value = json(
      "\xEF\xBB\xBF{\r\n\"a\": [null, NaN, null, Infinity, -Infinity, -1],\r\n\"b\": \"NaN \\\" null Infinity\\\\\", "
      "\"c\": NaN, \"d\": 16.0, \"e\": {\"__float__\": \"Infinity\"}, \"f\": 1, \"f\": 2}\r\n");
  const std::vector<const Json*> items = formats::items_of(member(*value, "a"));
  EXPECT_TRUE(formats::is_null(*items[0]) && formats::is_null(*items[2]));
  EXPECT_TRUE(std::isnan(number_of(*items[1]).value()) && std::isnan(number_of(member(*value, "c")).value()));
  EXPECT_EQ(number_of(*items[3]), INFINITY);
  EXPECT_EQ(number_of(*items[4]), -INFINITY);
  EXPECT_EQ(integer_of(*items[5]), -1);
  EXPECT_EQ(*formats::string_of(member(*value, "b")), "NaN \" null Infinity\\");
  EXPECT_EQ(integer_of(member(*value, "d")), 16);
  EXPECT_EQ(number_of(member(*value, "e")), INFINITY);
  EXPECT_EQ(integer_of(member(*value, "f")), 2);
}

TEST(JsonTest, OnlyWholeNumbersInRangeAreIntegers) {
  for (const std::string number : {"16.5", "NaN", "Infinity", "1e300", "18446744073709551615", "\"16\"", "true"}) {
    EXPECT_FALSE(integer_of(member(*json("{\"n\": " + number + "}"), "n"))) << number;
  }
}

TEST(JsonTest, ErrorsNameTheFileAndTheCause) {
  EXPECT_TRUE(refused({"test.json", "truncated"}, [] { json("{\"a\": [1, 2"); }));
  EXPECT_TRUE(refused({"test.json", "invalid JSON", "line 2"}, [] { json("{\n\"a\": 1,}"); }));
  EXPECT_TRUE(refused({"test.json", "not an object"}, [] { json("[1]"); }));
  EXPECT_TRUE(refused({"test.json", "not UTF-8"}, [] { json({"\xFF\xFE{\0}\0", 6}); })) << "UTF-16";
  EXPECT_TRUE(refused({"test.json", "not UTF-8"}, [] { json({"{\0}\0", 4}); })) << "UTF-16 without its mark";
}

// Searching the object for each new key would take minutes.
TEST(JsonTest, AnObjectOfManyKeysIsReadInOrderAndInLinearTime) {
  constexpr int kKeys = 300'000;
  std::string source = "{";
  for (int key = kKeys; key > 0; --key) source += text("\"{}\": 0{}", key, key > 1 ? "," : "}");
  const std::clock_t start = std::clock();
  const auto value = json(source);
  EXPECT_LT(std::clock() - start, 20 * CLOCKS_PER_SEC);
  const auto members = formats::members_of(*value);
  ASSERT_EQ(members.size(), kKeys);
  EXPECT_EQ(members.front().first, "300000");
  EXPECT_EQ(members.back().first, "1");
}

TEST(JsonTest, NestingIsLimited) {
  const auto nested = [](std::size_t depth) {
    return "{\"a\":" + std::string(depth, '[') + std::string(depth, ']') + "}";
  };
  EXPECT_NO_THROW(json(nested(formats::kMaxJsonDepth - 1)));
  EXPECT_TRUE(refused({"nested deeper than the limit of 64"}, [&] { json(nested(formats::kMaxJsonDepth)); }));
  EXPECT_TRUE(refused({"nested deeper"}, [&] { json(nested(1'000'000)); }));
}

TEST(JsonTest, AHugeFileIsRefusedUnread) {
  const Scratch folder(model_of("olmoe"));
  fs::resize_file(folder / "config.json", formats::kMaxJsonBytes + 1);
  EXPECT_TRUE(refused({"config.json", "limit of 100000000"}, [&] { load_model(folder.path()); }));
}

TEST(MessageTest, HoldsOnlyPrintableUtf8) {
  const auto message = [](const std::string& raw) { return std::string(Error(ErrorCode::kBadFile, raw).what()); };
  EXPECT_EQ(message("é\x1B[2J\n\xFF\xC3"), "é\\x1b[2J\\n\\xff\\xc3");
  EXPECT_EQ(message("\xED\xA0\x80 模型 😀"), "\\xed\\xa0\\x80 模型 😀");
  EXPECT_EQ(message("\xC2\x9B \xE2\x80\xAE"), "\\x9b \\u202e") << "a terminal's CSI, and a change of direction";
  EXPECT_EQ(message(R"("a\"b\\" 'c' \x1b)"), R"("a\"b\\" 'c' \x1b)") << "an error may be wrapped in another";
  EXPECT_LT(formats::in_quotes(std::string(100'000, 'a')).size(), 300);
}

class SafetensorsTest : public testing::Test {
 protected:
  testing::AssertionResult bytes_are_refused(const std::string& bytes, const std::string& cause) {
    write_bytes(file, bytes);
    return refused({file.string(), cause}, [&] { const SafetensorsFile opened(file); });
  }
  static std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                           const std::string& offsets) {
    return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape + R"(],"data_offsets":[)" + offsets + "]}";
  }
  static std::string with_16_bytes(const std::string& entries) {
    return safetensors_bytes("{" + entries + "}", std::string(16, '\0'));
  }

  const Scratch folder;
  const fs::path file = folder / "t.safetensors";
  Tensors tensors;
};

TEST_F(SafetensorsTest, WritesTheBytesThatThePythonLibraryWrites) {
  const fs::path theirs = kCases / "olmoe/expected.safetensors";
  const SafetensorsFile source(theirs);
  std::vector<NamedTensor> named;
  std::vector<Tensor> storage;
  for (const char* name : {"hidden_states", "output", "adapter_ids"}) {
    named.push_back({name, source.at(name).view().in_memory(storage)});
  }
  write_safetensors(file, named);
  EXPECT_TRUE(read_bytes(file) == read_bytes(theirs));
}

TEST_F(SafetensorsTest, WritesStridedAndEmptyTensors) {
  const TensorView turned = tensors.random(DType::kBF16, {3, 5}).transpose(0, 1);
  write_safetensors(file, std::vector<NamedTensor>{{"é\"", turned}, {"none", tensors.dirty(DType::kI64, {0, 4})}});
  const SafetensorsFile read(file);
  EXPECT_TRUE(same_bits(read.at("é\"").read(), turned));
  EXPECT_EQ(read.at("none").shape, (Shape{0, 4}));
  EXPECT_TRUE(refused({"t.safetensors", "no tensor 'other'"}, [&] { read.at("other"); }));
}

TEST_F(SafetensorsTest, AWriteThatFailsHalfwayLeavesTheOldFile) {
  write_bytes(file, "old");
  const std::vector<NamedTensor> named{{"x", tensors.random(DType::kF32, {4096})}};
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{1000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const auto result = refused({"t.safetensors", "cannot write"}, [&] { write_safetensors(file, named); });
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(result);
  EXPECT_EQ(read_bytes(file), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
  EXPECT_TRUE(refused({"nowhere", "No such file"}, [&] { write_safetensors(folder / "nowhere/t", named); }));
  EXPECT_TRUE(refused({"Is a directory"}, [&] { write_safetensors(folder.path(), named); }));
}

TEST_F(SafetensorsTest, AWriteKeepsALinkAndTheFilesPermissions) {
  write_bytes(folder / "real", "old");
  fs::permissions(folder / "real", fs::perms(0640));
  fs::create_symlink("real", file);
  write_safetensors(file, std::vector<NamedTensor>{{"x", tensors.floats({1}, {3})}});
  EXPECT_TRUE(fs::is_symlink(file));
  EXPECT_EQ(fs::status(file).permissions(), fs::perms(0640));
  EXPECT_EQ(values_of(SafetensorsFile(folder / "real").at("x").read()), std::vector<float>{3});
}

TEST_F(SafetensorsTest, WhatWeCannotViewMattersOnlyWhenItIsRead) {
  write_bytes(file, with_16_bytes(entry("new", "F6_E3M2", "4", "0,3") + "," + entry("scalar", "F32", "", "3,7") + "," +
                                  entry("conv", "U8", "1,1,1,1,2", "7,9") + R"(,"__metadata__":null)"));
  const SafetensorsFile read(file);
  EXPECT_EQ(values_of(read.at("scalar").read()), std::vector<float>{0});
  EXPECT_TRUE(refused(
      {"'new'", "F6_E3M2"}, [&] { read.at("new").view(); }, ErrorCode::kUnsupported));
  EXPECT_TRUE(refused(
      {"'conv'", "5 axes"}, [&] { read.at("conv").view(); }, ErrorCode::kUnsupported));
}

TEST_F(SafetensorsTest, ATruncatedFileIsRefusedWhereverItEnds) {
  const std::string whole = with_16_bytes(entry("x", "F32", "4", "0,16"));
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_TRUE(bytes_are_refused(whole.substr(0, size), "truncated")) << size;
  }
}

TEST_F(SafetensorsTest, OtherKindsOfFileAreToldApart) {
  EXPECT_TRUE(bytes_are_refused(kLfsPointer, "git-lfs pointer"));
  EXPECT_TRUE(bytes_are_refused("PK\x03\x04 archive/data.pkl", "pickled"));
  EXPECT_TRUE(bytes_are_refused("<!DOCTYPE html><title>404</title>", "not a safetensors file"));
  EXPECT_TRUE(bytes_are_refused(std::string(8, '\xFF') + "{}", "the limit is 100000000"));
  fs::remove(file);
  ASSERT_EQ(mkfifo(file.c_str(), 0600), 0);
  EXPECT_TRUE(refused({"not a regular file"}, [&] { const SafetensorsFile opened(file); }));
}

TEST_F(SafetensorsTest, BadHeadersAreRefused) {
  const std::pair<std::string, std::string> headers[] = {
      {entry("a", "F32", "2", "0,8") + "," + entry("b", "F32", "2", "4,12"), "'a' and 'b' overlap"},
      {entry("a", "F32", "2", "0,8") + "," + entry("a", "F32", "2", "8,16"), "two tensors called 'a'"},
      {entry("a", "F32", "5", "0,20"), "offsets are too large"},
      {entry("a", "F32", "2", "0,9223372036854775807"), "offsets are too large"},
      {entry("a", "F32", "2", "0,18446744073709551615"), "invalid entry in its data_offsets"},
      {entry("a", "F32", "2", "-8,0"), "invalid entry in its data_offsets"},
      {entry("a", "F32", "2", "8,0"), "not a start and a later end"},
      {entry("a", "F32", "2", "8"), "not a start and a later end"},
      {entry("a", "F32", "3", "0,8"), "needs 12 bytes"},
      {entry("a", "F32", "-2,-1", "0,8"), "invalid entry in its shape"},
      {entry("a", "F32", "4611686018427387904,4", "0,0"), "too large"},
      {entry(std::string(2000, 'a'), "F32", "2", "0,8"), "limit of 1024"},
      {R"("a":{"shape":[]})", "no dtype"},
      {R"("a":{"dtype":"F32"})", "no shape"},
  };
  for (const auto& [entries, cause] : headers) EXPECT_TRUE(bytes_are_refused(with_16_bytes(entries), cause));
}

// Lengthens the header by one byte, which puts every tensor at an odd address.
void misalign(const fs::path& file) {
  const std::string bytes = read_bytes(file);
  const auto length = *reinterpret_cast<const std::uint64_t*>(bytes.data());
  write_bytes(file, safetensors_bytes(bytes.substr(8, length) + " ", bytes.substr(8 + length)));
}

TEST(FolderTest, UnalignedTensorsLoad) {
  const Scratch model(model_of("gpt_oss"));
  const Scratch adapter(adapter_of("gpt_oss", "both_r4"));
  misalign(model / "model.safetensors");
  misalign(adapter / "adapter_model.safetensors");
  EXPECT_TRUE(same_weights(load_model(model.path()), load_model(model_of("gpt_oss"))));
  EXPECT_TRUE(
      same_updates(load_factors(adapter.path(), "gpt_oss"), load_factors(adapter_of("gpt_oss", "both_r4"), "gpt_oss")));
}

TEST(FolderTest, AHubCachesLinksLoad) {
  const Scratch cache;
  const fs::path source = model_of("qwen3_next_sharded");
  const fs::path snapshot = cache / "snapshots/abc";
  fs::create_directories(snapshot);
  fs::copy(source, cache / "blobs");
  for (const fs::directory_entry& file : fs::directory_iterator(source)) {
    fs::create_symlink("../../blobs" / file.path().filename(), snapshot / file.path().filename());
  }
  EXPECT_TRUE(same_weights(load_model(snapshot), load_model(source)));
  fs::remove(cache / "blobs/config.json");
  EXPECT_TRUE(refused({"config.json", "link to a missing file"}, [&] { load_model(snapshot); }));
}

TEST(FolderTest, WhatIsMissingIsNamed) {
  const Scratch folder(model_of("olmoe"));
  const auto load = [&] { load_model(folder.path()); };
  EXPECT_TRUE(refused({"nowhere", "No such file"}, [&] { load_model(folder / "nowhere"); }));
  EXPECT_TRUE(refused({"not a folder"}, [&] { load_model(folder / "model.safetensors"); }));
  EXPECT_TRUE(refused({"an adapter, not a model"}, [] { load_model(adapter_of("olmoe", "fused_r7")); }));
  EXPECT_TRUE(refused({"a model, not an adapter"}, [] { load_factors(model_of("olmoe")); }));
  fs::remove(folder / "model.safetensors");
  EXPECT_TRUE(refused({"model.safetensors", "no such file"}, load));
  write_bytes(folder / "pytorch_model.bin", "PK\x03\x04");
  EXPECT_TRUE(refused({"pytorch_model.bin", "pickled"}, load, ErrorCode::kUnsupported));
  write_bytes(folder / "config.json", kLfsPointer);
  EXPECT_TRUE(refused({"config.json", "git-lfs pointer"}, load));
}

class IndexTest : public testing::Test {
 protected:
  void point(const std::string& tensor, const Json& shard) {
    Members entries = texts_of(member(*index, "weight_map"));
    entries[tensor] = shard.dump();
    if (shard.is_null()) entries.erase(tensor);
    write_bytes(folder / kIndex, object_text({{"weight_map", object_text(entries)}}));
  }

  const fs::path source = model_of("qwen3_next_sharded");
  const Scratch folder{source};
  const std::shared_ptr<const Json> index = json(read_bytes(source / kIndex));
  const std::string router = kBlock + "gate.weight";
  const std::string router_shard = *formats::string_of(member(member(*index, "weight_map"), router));
  const std::function<void()> load = [&] { load_model(folder.path()); };
};

TEST_F(IndexTest, AMissingShardIsNamed) {
  fs::remove(folder / router_shard);
  EXPECT_TRUE(refused({router_shard, "missing"}, load));
}

TEST_F(IndexTest, AShardCannotLieOutsideTheFolder) {
  const std::string back_inside = "../" + folder.path().filename().string() + "/" + router_shard;
  for (const std::string& shard : {back_inside, (folder / router_shard).string(), "a/../../" + router_shard,
                                   "..\\" + router_shard, router_shard + '\0' + "x", std::string()}) {
    point(router, shard);
    EXPECT_TRUE(refused({kIndex, "outside the folder"}, load)) << shard;
  }
  fs::create_directory(folder / "inner");
  fs::copy(folder / router_shard, folder / "inner/..shard");
  point(router, "inner/..shard");
  EXPECT_TRUE(same_weights(load_model(folder.path()), load_model(source)));
}

TEST_F(IndexTest, AnIndexMustAgreeWithItsShards) {
  point(router, "model-00001-of-00005.safetensors");
  EXPECT_TRUE(refused({"model-00001-of-00005.safetensors", "no tensor", router}, load));
  point(router, 3);
  EXPECT_TRUE(refused({kIndex, "not a file name"}, load));
  write_bytes(folder / kIndex, "{}");
  EXPECT_TRUE(refused({kIndex, "weight_map"}, load));
}

TEST_F(IndexTest, ATensorThatTheIndexLeavesOutIsRefusedWhicheverShardHasIt) {
  const auto add_to = [&](const std::string& shard_name, const std::string& name) {
    const SafetensorsFile shard(source / shard_name);
    std::vector<Tensor> storage;
    std::vector<NamedTensor> named{{name, storage.emplace_back(Tensor(DType::kF32, {}, {0}))}};
    for (const auto& [key, tensor] : shard.tensors()) named.push_back({key, tensor.view().in_memory(storage)});
    write_safetensors(folder / shard_name, named);
  };
  for (int number = 1; number <= 5; ++number) {
    const std::string shard = text("model-0000{}-of-00005.safetensors", number);
    add_to(shard, kBlock + "gate.bias");
    EXPECT_TRUE(refused({shard, "gate.bias", "not in the index"}, load));
    add_to(shard, "lm_head.bias");
    EXPECT_NO_THROW(load());
    EXPECT_TRUE(refused({shard, "lm_head.bias", "not in the index"},
                        [&] { detail::Checkpoint(folder.path()).read_dense(DType::kF32, 1); }));
    write_bytes(folder / shard, read_bytes(source / shard));
  }
}

TEST_F(IndexTest, AShardThatTheLayerDoesNotNeedMayBeBroken) {
  write_bytes(folder / "model-00001-of-00005.safetensors", kLfsPointer);
  EXPECT_TRUE(same_weights(load_model(folder.path()), load_model(source)));
}

// Rows that lie far apart, a matrix of several pieces, and a transposed one take different paths out of the file.
TEST_F(SafetensorsTest, AnyWindowIsReadAsItIsInMemory) {
  const TensorView whole = tensors.random(DType::kF32, {300, 2100});
  write_safetensors(file, std::vector<NamedTensor>{{"x", whole}});
  const SafetensorsFile read(file);
  const auto windows = [](const auto& it) {
    return std::array{it,
                      it.slice(1, 7, 100),
                      it.slice(1, 7, 2000),
                      it.slice(0, 1, 150, 2),
                      it.transpose(0, 1),
                      it.transpose(0, 1).slice(0, 1, 1050, 2),
                      it.select(1, 5)};
  };
  const auto stored = windows(read.at("x").view());
  for (std::size_t i = 0; i < stored.size(); ++i) {
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      const TensorView to = tensors.dirty(dtype, shape_of(windows(whole)[i]));
      stored[i].copy_to(to);
      EXPECT_TRUE(same_bits(to, tensors.clone(windows(whole)[i], dtype))) << i;
    }
  }
}

}  // namespace
}  // namespace moiety::test
