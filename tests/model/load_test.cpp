#include <fstream>
#include <future>

#include "base/sizes.hpp"
#include "support/fault_injection.hpp"
#include "support/own_keeper.hpp"

namespace vramp::test {
namespace {

/// Tiny, empty and chunk-crossing tensors, at odd offsets.
Contents awkward_tensors(unsigned seed = 1) {
  Contents tensors;
  for (const std::size_t bytes :
       {std::size_t{1}, std::size_t{0}, std::size_t{255}, std::size_t{256}, (9 * kMiB) + 3,
        std::size_t{257}, 300 * kKiB, std::size_t{7}, std::size_t{0}}) {
    tensors.emplace_back(text("é {}", tensors.size()), random_bytes(bytes, seed++));
  }
  return tensors;
}

/// Calls `action` once, when the bytes are in and the load has not yet ended.
LoadOptions at_the_end(std::function<void()> action) {
  return {
      .progress = [action = std::move(action)](std::uint64_t done, std::uint64_t total) mutable {
        if (done == total && action) std::exchange(action, nullptr)();
      }};
}

}  // namespace

class Loads : public OnEachDevice, protected OwnKeeper {
 protected:
  Contents tensors = awkward_tensors();
  fs::path file = folder.write("my model.safetensors", model_file(tensors));
};
VRAMP_ON_EACH_DEVICE(Loads);

TEST_P(Loads, PutEveryTensorAlignedAndWhole) {
  const Bundle bundle = load_file(file, device());
  EXPECT_TRUE(contents_of(bundle) == tensors);
  for (const Tensor& tensor : bundle.tensors()) {
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor.data()) % 256, 0U);
    EXPECT_FALSE(tensor.read_only());
  }
  EXPECT_FALSE(fs::exists(directory));
}

TEST_P(Loads, LetOneSmallTensorGoOnWithoutTheRest) {
  Manager& manager = Manager::of(device());
  manager.trim();
  const Statistics before = manager.statistics();
  folder.write(file, model_file({{"a", random_bytes(40 * kMiB)},
                                 {"bias", "small"},
                                 {"none", ""},
                                 {"z", random_bytes(40 * kMiB)}}));
  std::optional<Bundle> bundle = load_file(file, device());
  EXPECT_EQ(manager.statistics().live - before.live, (80 * kMiB) + 256);
  const std::array kept{bundle->at("bias"), bundle->at("none")};
  bundle.reset();
  EXPECT_EQ(manager.statistics().live - before.live, 256U);
  EXPECT_LE(manager.statistics().reserved - before.reserved, 64 * kMiB);
  EXPECT_EQ(read_back(kept[0]), "small");
  EXPECT_EQ(kept[1].data(), kept[0].data());
}

TEST_P(Loads, GoUnderATagAndParkWithIt) {
  Manager& manager = Manager::of(device());
  const Bundle bundle = load_file(file, device(), {.tag = "model"});
  manager.park("model");
  std::array<std::byte, 1> first{};
  message_of(Errc::parked, [&] { bundle.at("é 0").copy_to_host(first); });
  message_of(Errc::parked, [&] { load_file(file, device(), {.tag = "model"}); });
  manager.wake("model");
  EXPECT_TRUE(contents_of(bundle) == tensors);
  message_of(Errc::invalid_argument, [&] { load(file, "m", device(), {.tag = "model"}); });
}

TEST_P(Loads, AreNotParkedMidway) {
  Manager& manager = Manager::of(device());
  LoadOptions options = at_the_end([&] {
    message_of(Errc::refused, [&] { manager.discard("loading"); });
    const auto from_elsewhere = [&] { manager.discard("loading", Deadline::after({})); };
    message_of(Errc::timed_out, [&] { std::async(std::launch::async, from_elsewhere).get(); });
  });
  options.tag = "loading";
  EXPECT_TRUE(contents_of(load_file(file, device(), options)) == tensors);
}

TEST_P(Loads, TakeAModelWithNoTensors) {
  folder.write(file, raw_file("{}"));
  EXPECT_TRUE(load_file(file, device()).tensors().empty());
  load(file, "none", device());
  EXPECT_TRUE(attach("none").tensors().empty());
}

TEST_P(Loads, TakeMoreTensorsThanAMessageCouldList) {
  Contents many;
  for (unsigned i = 0; i < 3000; ++i)
    many.emplace_back(text("tensor.{}", i), std::string(1 + (i % 300), static_cast<char>(i)));
  load(folder.write(file, model_file(many)), "many", device());
  const Bundle bundle = attach("many");
  for (const auto& [name, content] : many) {
    std::string copy(content.size(), '\0');
    bundle.at(name).copy_to_host(std::as_writable_bytes(std::span(copy)));
    ASSERT_EQ(copy, content);
  }
}

TEST_P(Loads, GiveTensorsThatKeepTheirMemoryAndCheckTheirBounds) {
  const Tensor tensor = load_file(file, device()).at("é 2");
  std::string tail(5, '\0');
  tensor.copy_to_host(std::as_writable_bytes(std::span(tail)), 250);
  EXPECT_EQ(tail, tensors[2].second.substr(250));
  for (const std::size_t offset : {std::size_t{251}, SIZE_MAX}) {
    message_of(Errc::invalid_argument,
               [&] { tensor.copy_to_host(std::as_writable_bytes(std::span(tail)), offset); });
  }
  EXPECT_THAT(
      message_of(Errc::not_found, [&] { std::ignore = load_file(file, device()).at("absent"); }),
      HasSubstr("absent"));
}

TEST_P(Loads, MakeABundleThatAttachesOnceForEachProcess) {
  const LoadResult result = load(file, "", device());
  EXPECT_THAT(result.bundle, testing::FieldsAre("my model", device().name(), device().uuid(), file,
                                                9'745'163, 9, 1, 0, false));
  std::optional bundle = attach("my model");
  EXPECT_TRUE(contents_of(*bundle) == tensors);
  EXPECT_TRUE(bundle->at("é 0").read_only());
  EXPECT_EQ(attach("my model").at("é 0").data(), bundle->at("é 0").data());
  EXPECT_EQ(list_bundles().at(0).users, 1U);
  bundle.reset();
  EXPECT_EQ(list_bundles().at(0).users, 0U);
}

TEST_P(Loads, OfAnUnchangedModelReadNothingByWhicheverPath) {
  load(file, "m", device());
  fs::create_symlink(file, folder.path() / "link");
  const LoadResult again =
      load(folder.path() / "link", "m", device(), at_the_end([] { ADD_FAILURE(); }));
  EXPECT_TRUE(again.reused);
  EXPECT_EQ(again.bundle.generation, 1U);
}

TEST_P(Loads, OfAChangedModelMakeAGenerationAndLeaveTheOldToItsUsers) {
  load(file, "m", device());
  const Bundle old = attach("m");
  // The same size, inode and modification time.
  const auto modified = fs::last_write_time(file);
  fs::last_write_time(folder.write(file, model_file(awkward_tensors(50))), modified);
  EXPECT_EQ(load(file, "m", device()).bundle.generation, 2U);
  EXPECT_TRUE(contents_of(attach("m")) == awkward_tensors(50));
  EXPECT_TRUE(contents_of(old) == tensors);
}

TEST_P(Loads, EightAtOnceReadOnceAndShareOneCopy) {
  std::vector<std::future<LoadResult>> loads;
  for (int i = 0; i < 8; ++i) {
    loads.push_back(std::async(
        std::launch::async, [&, i] { return load(file, i % 2 == 0 ? "even" : "odd", device()); }));
  }
  int reads = 0;
  for (auto& result : loads) reads += result.get().reused ? 0 : 1;
  EXPECT_EQ(reads, 1);
  const Bundle even = attach("even");
  EXPECT_EQ(attach("odd").at("é 0").data(), even.at("é 0").data());
}

TEST_P(Loads, AreInvisibleUntilWholeAndKeepTheOldGenerationIfTheyFail) {
  load(file, "m", device(), at_the_end([] { EXPECT_THAT(names(), ElementsAre()); }));
  const auto other = folder.write("other.safetensors", model_file(awkward_tensors(50)));
  bool interrupted = false;
  LoadOptions options = at_the_end([&] { interrupted = true; });
  options.deadline = Deadline().or_when([&] { return interrupted; });
  EXPECT_THAT(message_of(Errc::interrupted, [&] { load(other, "m", device(), options); }),
              HasSubstr("other.safetensors"));
  EXPECT_TRUE(contents_of(attach("m")) == tensors);
}

TEST_P(Loads, RefuseAFileThatWasWrittenToMeanwhile) {
  const auto overwrite =
      at_the_end([&] { std::ofstream(file, std::ios::in | std::ios::out).seekp(5000) << "new"; });
  EXPECT_THAT(message_of(Errc::file_changed, [&] { load(file, "m", device(), overwrite); }),
              HasSubstr("was written to"));
  EXPECT_THAT(names(), ElementsAre());
}

TEST_P(Loads, AreNotDisturbedByAFileThatIsReplacedWhole) {
  const auto replace =
      at_the_end([&] { fs::rename(folder.write("next", model_file({{"w", "new"}})), file); });
  load(file, "m", device(), replace);
  EXPECT_TRUE(contents_of(attach("m")) == tensors);
  EXPECT_EQ(load(file, "m", device()).bundle.generation, 2U);
}

TEST_P(Loads, OfMoreThanIsFreeGiveBothNumbers) {
  const std::uint64_t bytes = 4096 * kGiB;
  folder.write(file, raw_file(text(R"({{"w":["U8",[{0}],[0,{0}]]}})", bytes)));
  fs::resize_file(file, fs::file_size(file) + bytes);
  EXPECT_THAT(
      message_of(Errc::out_of_memory, [&] { load(file, "m", device()); }),
      testing::ContainsRegex("my model.safetensors.* needs 4.0 TiB on .* and [0-9.]+ .iB is free"));
  EXPECT_THAT(names(), ElementsAre());
}

TEST_P(Loads, RefuseNamesThatAreNotText) {
  for (const std::string& name :
       {std::string(256, 'n'), std::string("\xff"), std::string("a\0b", 3)}) {
    message_of(Errc::invalid_argument, [&] { load(file, name, device()); });
    message_of(Errc::invalid_argument, [&] { attach(name); });
  }
}

class ModelFaults : public OnFakeDriver, protected OwnKeeper {};

TEST_F(ModelFaults, NoFailedCallLeavesABundleOrAnythingElse) {
  const Contents tensors = awkward_tensors();
  const auto file = folder.write("m.safetensors", model_file(tensors));
  // The ring stays for the life of the process, so it is made first. With VRAMP_THREADS=1, as CTest
  // sets it here, this load makes all of it.
  load_file(folder.write("ring", model_file({{"w", random_bytes(64 * kMiB)}})), device());

  fail_each_call([&] {
    EXPECT_THAT(names(), ElementsAre());
    load(file, "m", device());
  });
  fail_each_call([] { attach("m"); });
  EXPECT_EQ(list_bundles().at(0).users, 0U);
  EXPECT_TRUE(contents_of(attach("m")) == tensors);
}

}  // namespace vramp::test
