#pragma once

#include <vector>

#include "transfer/host_bytes.hpp"
#include "transfer/source_file.hpp"

namespace vramp::detail {

/// Equal runs of a file's bytes, evenly spaced along each of several axes.
struct Runs {
  struct Axis {
    std::uint64_t count = 1;
    std::uint64_t stride = 0;  ///< In bytes; no less than what the axes inside it span.
  };

  std::uint64_t offset = 0;
  std::uint64_t run_bytes = 0;
  std::vector<Axis> axes;  ///< The innermost first. With none there is one run.
};

/// Those runs, one after the other, as the source of an upload. It reads through the page cache.
class StridedBytes final : public HostBytes {
 public:
  StridedBytes(const SourceFile& file, Runs runs) : file_(file), runs_(std::move(runs)) {}

  void get(std::uint64_t offset, std::span<std::byte> target) override;
  void put(std::uint64_t offset, std::span<const std::byte> source) override;

 private:
  /// Where in the file the byte at `offset` of the result is.
  [[nodiscard]] std::uint64_t locate(std::uint64_t offset) const;

  const SourceFile& file_;
  Runs runs_;
};

}  // namespace vramp::detail
