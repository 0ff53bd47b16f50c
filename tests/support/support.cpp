#include "support/support.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <thread>

#include "base/settings.hpp"
#include "device/discovery.hpp"
#include "format/safetensors.hpp"

namespace vramp::test {
namespace {

bool other_threads_sleep() {
  for (const auto& thread : fs::directory_iterator("/proc/self/task")) {
    std::string status;
    std::getline(std::ifstream(thread.path() / "stat"), status);
    if (thread.path().filename() != std::to_string(gettid()) &&
        status.find(") S ") == std::string::npos)
      return false;
  }
  return true;
}

}  // namespace

void OnEachKind::SetUp() {
  if (GetParam() == "host" || !survey_gpus().gpus.empty()) return;
  if (environment("VRAMP_REQUIRE_GPU")) FAIL() << survey_gpus().absence.problem;
  GTEST_SKIP() << survey_gpus().absence.problem;
}

TempFolder::TempFolder() {
  std::string pattern = "/var/tmp/vramp-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("no temporary folder");
  path_ = pattern;
}

TempFolder::~TempFolder() {
  // A keeper may still be writing in it.
  std::error_code failure;
  for (int attempt = 0; attempt < 10 && fs::exists(path_, failure); ++attempt)
    fs::remove_all(path_, failure);
}

fs::path TempFolder::write(const fs::path& name, std::string_view content) const {
  fs::path file = path_ / name;
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << content;
  return file;
}

ScopedVariable::ScopedVariable(const char* name, const std::string& value)
    : name_(name), previous_(environment(name)) {
  setenv(name, value.c_str(), 1);
}

ScopedVariable::~ScopedVariable() {
  if (previous_) {
    setenv(name_, previous_->c_str(), 1);
  } else {
    unsetenv(name_);
  }
}

std::string random_bytes(std::size_t count, unsigned seed) {
  // Repeating a block of prime length is as good for finding misplaced bytes, and quick under
  // sanitizers.
  std::mt19937 random(seed);
  std::string block(std::min<std::size_t>(count, 65521), '\0');
  for (char& byte : block) byte = static_cast<char>(random());
  std::string bytes;
  bytes.reserve(count);
  while (bytes.size() < count) bytes.append(block, 0, count - bytes.size());
  return bytes;
}

std::string read_back(Device& device, const void* address, std::size_t bytes) {
  std::string content(bytes, '?');
  Stream stream(device);
  stream.download(std::as_writable_bytes(std::span(content)), address);
  stream.synchronize();
  return content;
}

std::string read_back(const Tensor& tensor) {
  return read_back(tensor.device(), tensor.data(), tensor.bytes());
}

std::string raw_file(std::string_view header, std::string_view data) {
  std::string file;
  for (unsigned i = 0; i < 8; ++i) file += static_cast<char>(header.size() >> (8 * i));
  return file.append(header).append(data);
}

std::string model_file(const Contents& tensors) {
  Header header;
  std::string data;
  for (const auto& [name, content] : tensors) {
    header.tensors.push_back({name,
                              DType::u8,
                              {static_cast<std::int64_t>(content.size())},
                              data.size(),
                              data.size() + content.size()});
    data += content;
  }
  return encode_header(header) + data;
}

Contents contents_of(const Bundle& bundle) {
  Contents contents;
  for (const Tensor& tensor : bundle.tensors())
    contents.emplace_back(tensor.name(), read_back(tensor));
  return contents;
}

std::string message_of(std::error_code expected, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), expected) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown; expected " << expected.message();
  return {};
}

bool eventually(const std::function<bool()>& condition) {
  for (int attempt = 0; attempt < 4000; ++attempt) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return false;
}

std::size_t open_descriptors() {
  return static_cast<std::size_t>(std::distance(fs::directory_iterator("/proc/self/fd"), {}));
}

bool passes_in_child(const std::function<void()>& body) {
  // AddressSanitizer's allocator stays locked in the child if another thread was in it.
  EXPECT_TRUE(eventually(other_threads_sleep));
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);  // A hang is a failure.
    EXPECT_NO_THROW(body());
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace vramp::test
