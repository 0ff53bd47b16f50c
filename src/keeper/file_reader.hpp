#pragma once

#include <vector>

#include "snapshot/worker_protocol.hpp"
#include "transfer/pipeline.hpp"

namespace vramp::detail {

/// The worker's way to files that it has not pinned. It reads through the page cache, where the
/// client's next suspension will want them. One thread at a time.
class FileReader final : private HostBytes {
 public:
  FileReader(Device& gpu, std::vector<Descriptor> files)
      : files_(std::move(files)), pipeline_(gpu, PipelineOptions::for_this_process()) {}

  /// Returns once the copies, which must lie within `memory`, are done. Throws Error.
  void fill(std::span<std::byte> memory, std::span<const WorkerCopy> copies);

 private:
  void get(std::uint64_t offset, std::span<std::byte> target) override;
  void put(std::uint64_t offset, std::span<const std::byte> source) override;

  std::vector<Descriptor> files_;
  Pipeline pipeline_;
};

}  // namespace vramp::detail
