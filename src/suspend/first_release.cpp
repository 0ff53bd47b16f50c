#include "suspend/first_release.hpp"

#include <algorithm>
#include <array>

// A number was its bytes in memory. A string or a list was a 32-bit count, and then its items.

namespace vramp::detail::first_release {
namespace {

constexpr std::uint32_t kVersion = 1;

class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T number() {
    T value{};
    const std::string_view bytes = take(sizeof value);
    bytes.copy(reinterpret_cast<char*>(&value), bytes.size());
    return value;
  }

  bool flag() { return number<std::uint8_t>() != 0; }
  std::uint64_t size() { return number<std::uint64_t>(); }
  std::string string() { return std::string(take(number<std::uint32_t>())); }

  template <class ReadItem>
  void list(ReadItem read_item) {
    for (auto left = number<std::uint32_t>(); left > 0 && is_whole_; --left) read_item();
  }

  [[nodiscard]] bool is_at_end() const { return is_whole_ && rest_.empty(); }

 private:
  std::string_view take(std::size_t count) {
    is_whole_ = is_whole_ && count <= rest_.size();
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view rest_;
  bool is_whole_ = true;
};

template <class T>
std::string bytes_of_number(T number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string counted(const std::string& bytes) {
  return bytes_of_number(static_cast<std::uint32_t>(bytes.size())) + bytes;
}

}  // namespace

bool decode(std::string_view bytes, AgentReply& reply) {
  constexpr std::array kStages{Stage::running, Stage::held, Stage::saved, Stage::parked};
  Cursor in(bytes);
  if (in.number<std::uint32_t>() != kVersion) return false;
  reply.error = {in.number<std::int32_t>(), in.string(), in.string(), in.size(), in.size()};
  AgentStatus& status = reply.status;
  status.state.stage = kStages[in.number<std::uint8_t>() % kStages.size()];
  status.gated = in.flag();
  status.state.wake = in.flag() ? WakeRule::on_call : WakeRule::on_command;
  in.list([&] { status.regions.push_back({in.string(), in.size()}); });
  status.copied_bytes = in.size();
  const std::uint64_t stored_bytes = in.size();
  status.folder = in.string();
  (status.folder.empty() ? status.host_bytes : status.disk_bytes) = stored_bytes;
  in.list([&] { status.unmanaged.push_back(in.string()); });
  status.obstacle.what = in.string();
  return in.is_at_end();
}

bool decode(std::string_view bytes, Footprint& footprint) {
  Cursor in(bytes);
  if (in.number<std::uint32_t>() != kVersion) return false;
  in.list([&] { footprint.gpus.push_back({in.string(), in.size(), in.size()}); });
  footprint.private_bytes = in.size();
  return in.is_at_end();
}

bool decode(std::string_view bytes, Enrolment& enrolment) {
  Cursor in(bytes);
  if (in.number<std::uint32_t>() != kVersion) return false;
  enrolment = {in.string(), in.flag()};
  return in.is_at_end();
}

bool decode(std::string_view bytes, RunSettings& settings) {
  Cursor in(bytes);
  settings = {in.size(),
              in.string(),
              in.number<std::int64_t>(),
              in.number<std::int64_t>(),
              in.string(),
              in.flag(),
              in.flag(),
              {}};
  return in.is_at_end();
}

std::string encode(const AgentRequest& request) {
  // That release closed the gate and drained in one step.
  constexpr std::array kSteps{
      Step::status,     Step::claim,   Step::drain, Step::save,    Step::evacuate,
      Step::checkpoint, Step::restore, Step::wake,  Step::release, Step::disable_auto_wake};
  constexpr std::size_t kBytesOfNoError = 28;
  const Step step = request.step == Step::close ? Step::status : request.step;
  const auto position = static_cast<std::uint8_t>(std::ranges::find(kSteps, step) - kSteps.begin());
  return bytes_of_number(kVersion) + std::string(kBytesOfNoError, '\0') +
         bytes_of_number(position) + bytes_of_number(request.timeout_ms) + counted(request.folder) +
         bytes_of_number(request.keep_copy);
}

std::string encode(std::span<const GpuUsage> usage) {
  std::string bytes = bytes_of_number(static_cast<std::uint32_t>(usage.size()));
  for (const GpuUsage& gpu : usage)
    bytes +=
        counted(gpu.uuid) + bytes_of_number(gpu.memory.free) + bytes_of_number(gpu.memory.total);
  return bytes;
}

}  // namespace vramp::detail::first_release
