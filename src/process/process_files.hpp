#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/wire.hpp"
#include "process/process_handle.hpp"

namespace vramp::detail {

/// A folder with a record for each of some processes, named PID-STARTTIME. A record is its type's
/// `kVersion` and then its fields; one that is missing, damaged or of another version reads as
/// nothing.
class ProcessFiles {
 public:
  explicit ProcessFiles(std::filesystem::path folder) : folder_(std::move(folder)) {}

  template <class Record>
  void save(const ProcessHandle& process, const Record& record) const {
    WireWriter writer;
    writer.put(Record::kVersion);
    writer.put(record);
    write(process, writer.bytes());
  }

  template <class Record>
  [[nodiscard]] std::optional<Record> load(const ProcessHandle& process) const {
    const std::string bytes = read(process);
    WireReader reader(bytes);
    std::uint32_t version = 0;
    Record record;
    reader.get(version);
    reader.get(record);
    return version == Record::kVersion && reader.finished() ? std::optional(record) : std::nullopt;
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
