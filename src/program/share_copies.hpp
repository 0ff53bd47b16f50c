#pragma once

#include <map>

#include "device/cuda/share.hpp"
#include "transfer/pipeline.hpp"

namespace vramp::detail {

/// Copies shares to and from their tables' files. It maps each for itself, since the program may
/// have no mapping, or none that can be written.
class ShareCopier {
 public:
  /// A download leaves zeros out, so its part of the file must be new.
  void copy(Direction direction, const Share& share, std::uint64_t offset_in_file);

 private:
  std::map<Device*, Pipeline> pipelines_;
};

}  // namespace vramp::detail
