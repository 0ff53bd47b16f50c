// Which files a path means.

#include "model/folder.hpp"

#include <sys/stat.h>

#include "support/support.hpp"

namespace vramp::test {

class Folders : public testing::Test {
 protected:
  void add(const std::string& file, const std::vector<std::string>& names) const {
    Contents tensors;
    for (const std::string& name : names) tensors.emplace_back(name, "x");
    folder.write(file, model_file(tensors));
  }

  void add_index(const std::string& weight_map,
                 const std::string& file = "model.safetensors.index.json") const {
    folder.write(file, "{\"weight_map\": {" + weight_map + "}}");
  }

  /// "tensor from file", for each tensor.
  [[nodiscard]] std::vector<std::string> found(const fs::path& below = "") const {
    const CheckpointInfo info = inspect(folder.path() / below);
    std::vector<std::string> lines;
    for (const TensorInfo& tensor : info.tensors) {
      lines.push_back(tensor.name + " from " + info.files[tensor.file].path.filename().native());
    }
    return lines;
  }

  [[nodiscard]] std::string refusal(Errc code, const fs::path& below = "") const {
    return message_of(code, [&] { inspect(folder.path() / below); });
  }

  TempFolder folder;
};

TEST_F(Folders, TheIndexWinsOverAConsolidatedCopyAndBetweenShards) {
  add("one.safetensors", {"a", "b"});
  add("two.safetensors", {"a", "b", "unlisted"});
  add("consolidated.safetensors", {"a", "b", "other"});
  add_index(R"("a": "two.safetensors", "b": "one.safetensors")");
  const auto expected = ElementsAre("b from one.safetensors", "a from two.safetensors",
                                    "unlisted from two.safetensors");
  EXPECT_THAT(found(), expected);
  EXPECT_THAT(found("model.safetensors.index.json"), expected);
}

TEST_F(Folders, AMissingShardOrTensorIsNamed) {
  add("one.safetensors", {"a"});
  add_index(R"("a": "one.safetensors", "b": "two.safetensors")");
  EXPECT_THAT(refusal(Errc::not_found), HasSubstr("two.safetensors' is missing"));
  add("two.safetensors", {"c"});
  EXPECT_THAT(refusal(Errc::invalid_file), HasSubstr("two.safetensors' lacks tensor 'b'"));
}

TEST_F(Folders, ShardsNeedNoIndexButMustBeCompleteAndAlone) {
  add("model-00001-of-00003.safetensors", {"a"});
  add("model-00003-of-00003.safetensors", {"c"});
  EXPECT_THAT(refusal(Errc::not_found), HasSubstr("00002-of-00003"));
  add("model-00002-of-00003.safetensors", {"b"});
  EXPECT_EQ(found().size(), 3U);
  add("consolidated.safetensors", {"renamed"});
  EXPECT_THAT(refusal(Errc::invalid_file),
              AllOf(HasSubstr("ambiguous"), HasSubstr("consolidated.safetensors")));
}

TEST_F(Folders, PlainFilesAreJoinedUnlessTheyShareAName) {
  add("a.safetensors", {"a"});
  add("b.safetensors", {"b"});
  folder.write("._a.safetensors", "macOS keeps attributes here");
  EXPECT_THAT(found(), ElementsAre("a from a.safetensors", "b from b.safetensors"));
  add("c.safetensors", {"a"});
  EXPECT_THAT(refusal(Errc::invalid_file),
              AllOf(HasSubstr("tensor 'a' is in both"), HasSubstr("c.safetensors")));
}

TEST_F(Folders, AVariantIsUsedOnlyWhereItIsAlone) {
  add("model.fp16-00001-of-00001.safetensors", {"a"});
  add_index(R"("a": "model.fp16-00001-of-00001.safetensors")", "model.safetensors.index.fp16.json");
  EXPECT_THAT(found(), ElementsAre("a from model.fp16-00001-of-00001.safetensors"));
  add("model.safetensors", {"a"});
  EXPECT_THAT(found(), ElementsAre("a from model.safetensors"));
}

TEST_F(Folders, OfTwoIndexesOnlyTheConventionalOneDecides) {
  add("x.safetensors", {"a", "b"});
  add_index(R"("a": "x.safetensors")", "first.safetensors.index.json");
  add_index(R"("a": "absent.safetensors")", "second.safetensors.index.json");
  EXPECT_THAT(refusal(Errc::invalid_file), HasSubstr("ambiguous"));
  add_index(R"("a": "x.safetensors")");
  EXPECT_EQ(found().size(), 2U);
}

TEST_F(Folders, APipelineGivesEachListedComponentItsPrefix) {
  folder.write("model_index.json",
               R"({"unet": ["d", "U"], "vae": ["d", "V"], "scheduler": ["d", "S"]})");
  folder.write("scheduler/scheduler_config.json", "{}");
  add("all-in-one.safetensors", {"x"});
  add("unet/part.safetensors", {"w"});
  add_index(R"("w": "part.safetensors")", "unet/diffusion_pytorch_model.safetensors.index.json");
  add("vae/diffusion_pytorch_model.safetensors", {"w"});
  add("vae/diffusion_pytorch_model.fp16.safetensors", {"w"});
  add("vae_spare/diffusion_pytorch_model.safetensors", {"w"});
  EXPECT_THAT(found(), ElementsAre("unet.w from part.safetensors",
                                   "vae.w from diffusion_pytorch_model.safetensors"));
}

TEST_F(Folders, AComponentThatIsOnlyAPickleIsNotLeftOutSilently) {
  add("unet/model.safetensors", {"w"});
  folder.write("vae/diffusion_pytorch_model.bin", "never read");
  EXPECT_THAT(refusal(Errc::invalid_file),
              AllOf(HasSubstr("diffusion_pytorch_model.bin"), HasSubstr("pickle")));
}

TEST_F(Folders, APipelineThatLacksANetworkIsIncomplete) {
  folder.write("model_index.json",
               R"({"unet": ["d", "U"], "vae": ["d", "V"], "tokenizer": ["t", "T"]})");
  add("vae/model.safetensors", {"w"});
  EXPECT_THAT(refusal(Errc::not_found), HasSubstr("unet' are missing"));
  folder.write("unet/config.json", "{}");
  EXPECT_THAT(refusal(Errc::not_found), HasSubstr("unet' are missing"));
}

TEST_F(Folders, AnIndexLeftBehindByASaveInOneFileIsPassedOver) {
  add("model.safetensors", {"a", "b"});
  add_index(R"("a": "one.safetensors", "b": "two.safetensors")");
  EXPECT_THAT(found(), ElementsAre("a from model.safetensors", "b from model.safetensors"));
  add("one.safetensors", {"a"});
  EXPECT_THAT(refusal(Errc::not_found), HasSubstr("two.safetensors' is missing"));
}

TEST_F(Folders, AfterReshardingTheWeightsAreThoseThatTransformersLoads) {
  add("model.safetensors", {"a"});
  add("one.safetensors", {"a"});
  add_index(R"("a": "one.safetensors")");
  EXPECT_THAT(found(), ElementsAre("a from one.safetensors"));
  folder.write("config.json", R"({"limit": Infinity})");
  EXPECT_THAT(found(), ElementsAre("a from model.safetensors"));
  folder.write("config.json", R"({"transformers_weights": "one.safetensors"})");
  EXPECT_THAT(found(), ElementsAre("a from one.safetensors"));
}

TEST_F(Folders, ACacheNeverMergesItsSnapshots) {
  add("repository/snapshots/aaa/model.safetensors", {"a"});
  EXPECT_THAT(found("repository"), ElementsAre("a from model.safetensors"));
  add("repository/snapshots/bbb/model.safetensors", {"b"});
  EXPECT_THAT(refusal(Errc::invalid_file, "repository"), HasSubstr("2 snapshots"));
  for (const char* nothing : {"", "\n", " \r\n"}) {
    folder.write("repository/refs/main", nothing);
    EXPECT_THAT(refusal(Errc::invalid_file, "repository"), HasSubstr("main' is empty"));
  }
  for (const char* wrong : {".", "..", "/", "ccc"}) {
    folder.write("repository/refs/main", wrong);
    EXPECT_THAT(refusal(Errc::not_found, "repository"), HasSubstr("which is missing"));
  }
  folder.write("repository/refs/main", "\xEF\xBB\xBF bbb\r\n");
  EXPECT_THAT(found("repository"), ElementsAre("b from model.safetensors"));
}

TEST_F(Folders, TheFolderOfSnapshotsStandsForItsRepository) {
  add("models--o--m/snapshots/aaa/model.safetensors", {"a"});
  add("models--o--m/snapshots/bbb/model.safetensors", {"b"});
  folder.write("models--o--m/refs/main", "aaa");
  EXPECT_THAT(found("models--o--m/snapshots/"), ElementsAre("a from model.safetensors"));
}

TEST_F(Folders, AnIndexMayHaveTheNumbersThatOnlyPythonWrites) {
  add("NaN.safetensors", {"Infinity"});
  folder.write("model.safetensors.index.json",
               R"({"metadata": {"a": NaN, "b\"": [-Infinity, Infinity]},
                   "weight_map": {"Infinity": "NaN.safetensors"}})");
  EXPECT_THAT(found(), ElementsAre("Infinity from NaN.safetensors"));
}

TEST(Models, AreTheSameAcrossVersionsAndShardings) {
  for (const char* path : {"/m/", "/m/model.safetensors", "/m/model.safetensors.index.json"})
    EXPECT_EQ(model_of(path), "/m");
  for (const char* path : {"/m/model.fp16.safetensors", "/m/other.safetensors", "/m/unet"})
    EXPECT_NE(model_of(path), "/m");
  EXPECT_EQ(model_of("/c/models--o--m/snapshots/aaa/vae/model.safetensors"), "/c/models--o--m/vae");
  EXPECT_NE(model_of("/run/snapshots/1"), model_of("/run/snapshots/2"));
}

TEST_F(Folders, NothingIsGuessed) {
  add("run/checkpoint-500/model.safetensors", {"w"});
  add("run/checkpoint-1000/model.safetensors", {"w"});
  EXPECT_THAT(refusal(Errc::invalid_file, "run"), HasSubstr("several checkpoints"));

  add("mix/model.safetensors", {"a"});
  add("mix/part.safetensors", {"b"});
  add_index(R"("b": "part.safetensors")", "mix/extra.safetensors.index.json");
  EXPECT_THAT(refusal(Errc::invalid_file, "mix"), HasSubstr("ambiguous"));

  add("zero/model-00000-of-00002.safetensors", {"a"});
  add("zero/model-00002-of-00002.safetensors", {"c"});
  EXPECT_THAT(refusal(Errc::not_found, "zero"), HasSubstr("00001-of-00002"));
}

TEST_F(Folders, NameTheFilesWhoseOwnNamesSayNothing) {
  EXPECT_EQ(default_bundle_name("/models/bert/model.safetensors"), "bert");
  EXPECT_EQ(default_bundle_name("/models/bert/large.safetensors"), "large");
  EXPECT_EQ(default_bundle_name("/model.safetensors"), "model");
}

TEST_F(Folders, ACacheSnapshotIsFollowedThroughItsLinks) {
  const fs::path repository = "models--org--tiny-llm";
  const fs::path snapshot = repository / "snapshots/0123abc";
  add(repository / "blobs/111", {"a"});
  add_index(R"("a": "shard.safetensors")", repository / "blobs/222");
  folder.write(repository / "refs/main", "0123abc\n");
  fs::create_directories(folder.path() / snapshot);
  fs::create_symlink("../../blobs/111", folder.path() / snapshot / "shard.safetensors");
  fs::create_symlink("../../blobs/222", folder.path() / snapshot / "model.safetensors.index.json");
  for (const fs::path& path :
       {repository, snapshot, snapshot / "", snapshot / "model.safetensors.index.json"}) {
    EXPECT_THAT(found(path), ElementsAre("a from shard.safetensors"));
    EXPECT_EQ(default_bundle_name(folder.path() / path), "tiny-llm");
  }
  fs::remove(folder.path() / repository / "blobs/111");
  EXPECT_THAT(refusal(Errc::not_found, snapshot), HasSubstr("is a link to '../../blobs/111'"));
}

TEST_F(Folders, WhatIsNoModelIsRefusedWithoutBlocking) {
  EXPECT_THAT(refusal(Errc::not_found), HasSubstr("no safetensors files"));
  EXPECT_THAT(refusal(Errc::not_found, "absent"), HasSubstr("No such file"));
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(refusal(Errc::invalid_file, "pipe"), HasSubstr("not a regular file"));
  EXPECT_THAT(refusal(Errc::invalid_argument, std::string("pipe\0x", 6)), HasSubstr("NUL"));
  folder.write("pytorch_model.bin", "never read");
  EXPECT_THAT(refusal(Errc::invalid_file), HasSubstr("convert it"));
}

}  // namespace vramp::test
