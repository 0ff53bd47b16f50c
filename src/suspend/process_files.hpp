#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "suspend/first_release.hpp"
#include "suspend/process_handle.hpp"

namespace vramp::detail {

/// A folder with a record for each of some processes, named PID-STARTTIME. A record that is
/// missing or damaged reads as nothing.
class ProcessFiles {
 public:
  explicit ProcessFiles(std::filesystem::path folder) : folder_(std::move(folder)) {}

  template <Record T>
  void save(const ProcessHandle& process, const T& record) const {
    write(process, encode_record(record));
  }

  template <Record T>
  [[nodiscard]] std::optional<T> load(const ProcessHandle& process) const {
    return first_release::decode_either<T>(read(process));
  }

  void remove(const ProcessHandle& process) const noexcept;

  /// By pid. The records of those that have gone are removed, as they are by save().
  std::vector<pid_t> sweep() const;  // NOLINT(modernize-use-nodiscard)

 private:
  [[nodiscard]] std::filesystem::path path_for(const ProcessHandle& process) const;
  void write(const ProcessHandle& process, std::string_view bytes) const;
  [[nodiscard]] std::string read(const ProcessHandle& process) const;

  std::filesystem::path folder_;
};

}  // namespace vramp::detail
