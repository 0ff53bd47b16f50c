#include "program/share_copies.hpp"

#include <array>
#include <cstring>

#include "base/failure.hpp"
#include "device/cuda/cuda_backend.hpp"

namespace vramp::detail {
namespace {

class BytesInTable final : public HostBytes {
 public:
  explicit BytesInTable(const ShareTable& table) : fd_(table.fd()) {}

  void get(std::uint64_t offset, std::span<std::byte> target) override {
    if (read_at(fd_, target, offset, "host memory") == target.size()) return;
    throw Error(Errc::invalid_file, "host", "the saved bytes of shared memory are incomplete");
  }

  void put(std::uint64_t offset, std::span<const std::byte> source) override {
    const bool is_zero = source.front() == std::byte{0} &&
                         std::memcmp(source.data(), source.data() + 1, source.size() - 1) == 0;
    if (!is_zero) write_at(fd_, source, offset, "host memory");
  }

 private:
  int fd_;
};

}  // namespace

void ShareCopier::copy(Direction direction, const Share& share, std::uint64_t offset_in_file) {
  Device& gpu = share.gpu();
  Pipeline& pipeline =
      pipelines_.try_emplace(&gpu, gpu, PipelineOptions::for_this_process()).first->second;
  const std::span<std::byte> window = gpu.backend().reserve(share.size());
  bool is_mapped = false;
  const auto failure = failure_of([&] {
    map_by_handle(context_of(gpu.backend()), window, share.handle());
    is_mapped = true;
    gpu.backend().set_access(window, Access::read_write);
    BytesInTable file(share.table());
    pipeline.copy(direction, file, std::array{CopyRange{window, offset_in_file}});
  });
  if (is_mapped) gpu.backend().unmap(window);
  gpu.backend().unreserve(window);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace vramp::detail
