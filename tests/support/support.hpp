#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "vramp/vramp.hpp"

namespace vramp::test {

namespace fs = std::filesystem;
using namespace vramp::detail;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

/// Runs on the host and on cuda. Without a GPU the second is skipped, unless VRAMP_REQUIRE_GPU is
/// set.
class OnEachKind : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
};

class OnEachDevice : public OnEachKind {
 protected:
  static Device& device() { return Device::open(GetParam()); }
};

#define VRAMP_ON_EACH_DEVICE(Suite)                                  \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("host", "cuda"), \
                           [](const auto& instance) { return instance.param; })

/// A new folder on a disk, removed with all that is in it.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  [[nodiscard]] const fs::path& path() const { return path_; }

  /// Makes the folders above the file too.
  fs::path write(const fs::path& name, std::string_view content) const;

 private:
  fs::path path_;
};

/// Sets a variable until destruction.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value);
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable();

 private:
  const char* name_;
  std::optional<std::string> previous_;
};

std::string random_bytes(std::size_t count, unsigned seed = 1);

/// The contents of device memory, by a stream and not by the pipeline.
std::string read_back(Device& device, const void* address, std::size_t bytes);
std::string read_back(const Tensor& tensor);

/// A safetensors file with this header and data, valid or not.
std::string raw_file(std::string_view header, std::string_view data = {});

/// A safetensors file of U8 tensors with these names and contents.
using Contents = std::vector<std::pair<std::string, std::string>>;
std::string model_file(const Contents& tensors);
Contents contents_of(const Bundle& bundle);

/// The message of the Error that `action` throws. Anything else, or another code, fails the test.
std::string message_of(std::error_code expected, const std::function<void()>& action);

/// Whether `condition` turns true within a generous time.
bool eventually(const std::function<bool()>& condition);

std::size_t open_descriptors();

/// Runs `body` in a forked child, and returns whether it passed its checks.
bool passes_in_child(const std::function<void()>& body);

/// ThreadSanitizer cannot follow threads that start in the child of a process with threads.
#ifdef __SANITIZE_THREAD__
inline constexpr bool kChildrenMayStartThreads = false;
#else
inline constexpr bool kChildrenMayStartThreads = true;
#endif

}  // namespace vramp::test
