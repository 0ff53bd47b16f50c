#include "suspend/process_files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

std::string record_name(pid_t pid, std::uint64_t start_time) {
  return text("{}-{}", pid, start_time);
}

}  // namespace

std::filesystem::path ProcessFiles::path_for(const ProcessHandle& process) const {
  return folder_ / record_name(process.pid(), process.start_time());
}

std::vector<pid_t> ProcessFiles::sweep() const {
  std::vector<pid_t> living;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder_, ignored)) {
    const std::string name = entry.path().stem();
    const auto pid = static_cast<pid_t>(std::strtol(name.c_str(), nullptr, 10));
    if (name != record_name(pid, start_time_of(pid).value_or(0))) {
      unlink(entry.path().c_str());
    } else if (!entry.path().has_extension()) {
      living.push_back(pid);
    }
  }
  std::sort(living.begin(), living.end());
  return living;
}

void ProcessFiles::write(const ProcessHandle& process, std::string_view bytes) const {
  std::error_code left_for_open_to_report;
  std::filesystem::create_directory(folder_, left_for_open_to_report);
  sweep();
  const std::string path = path_for(process);
  const std::string draft = path + ".draft";
  write_all(Descriptor::open(draft, O_WRONLY | O_CREAT | O_TRUNC).get(), bytes_of(bytes), draft);
  if (rename(draft.c_str(), path.c_str()) != 0) throw system_error(errno, "write to", path);
}

std::string ProcessFiles::read(const ProcessHandle& process) const {
  const std::string path = path_for(process);
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return file ? read_to_end(file.get(), path) : "";
}

void ProcessFiles::remove(const ProcessHandle& process) const noexcept {
  unlink(path_for(process).c_str());
}

}  // namespace vramp::detail
