#pragma once

#include <filesystem>

#include "base/descriptor.hpp"

namespace vramp::detail {

/// A new file that takes the place of `path` in one step, or leaves no trace. Where the file system
/// has no nameless files, a kill leaves a hidden one beside `path`.
class Replacement {
 public:
  enum class Sync { no, yes };

  /// It has the old file's mode and access control list, its owner and group as far as this user
  /// may give them, and room for `bytes` where that can be promised.
  Replacement(std::filesystem::path path, std::uint64_t bytes);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  [[nodiscard]] const Descriptor& descriptor() const noexcept { return file_; }
  void commit(Sync sync);

 private:
  void prepare(std::uint64_t bytes);

  std::filesystem::path path_;
  std::filesystem::path folder_;
  std::filesystem::path draft_;
  Descriptor file_;
  bool has_name_ = false;
};

}  // namespace vramp::detail
