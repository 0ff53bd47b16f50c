#include "program/mapped_files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "base/descriptor.hpp"
#include "base/failure.hpp"
#include "base/mutex.hpp"
#include "base/text.hpp"
#include "snapshot/origins.hpp"

namespace vramp::detail {
namespace {

struct FileMapping {
  std::uintptr_t start = 0;
  std::uintptr_t end = 0;
  std::uint64_t offset = 0;
  std::string path{};

  /// Empty if there is no such mapping now. Unlike /proc/self/maps, the link escapes nothing.
  [[nodiscard]] std::string current_path() const {
    std::error_code gone;
    return std::filesystem::read_symlink(text("/proc/self/map_files/{:x}-{:x}", start, end), gone);
  }
};

/// Nothing if the address is not in a mapping of a file that has a name.
std::optional<FileMapping> search_mappings(std::uintptr_t address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (std::stoull(line.substr(line.find('-') + 1, 16), nullptr, 16) <= address) continue;
    FileMapping found;
    char dash = 0;
    std::string permissions;
    std::istringstream(line) >> std::hex >> found.start >> dash >> found.end >> permissions >>
        found.offset;
    found.path = found.current_path();
    if (found.start > address || !found.path.starts_with('/') || found.path.ends_with(" (deleted)"))
      break;
    return found;
  }
  return std::nullopt;
}

/// A search takes about a millisecond in a large process, so this class avoids most of them.
class MappedFiles {
 public:
  std::optional<FileMapping> around(std::uintptr_t address) {
    using namespace std::chrono_literals;
    if (!is_page_of_a_file(address)) return std::nullopt;
    if (last_.start <= address && address < last_.end && last_.current_path() == last_.path)
      return last_;
    // Shared memory looks like a file, and a data loader sends new batches from it all the time.
    const auto now = Deadline::Clock::now();
    if (wasted_ > 100ms + ((now - began_) / 100)) return std::nullopt;
    auto found = search_mappings(address);
    if (found) last_ = *found;
    if (!found) wasted_ += Deadline::Clock::now() - now;
    return found;
  }

 private:
  /// The page must have been touched.
  bool is_page_of_a_file(std::uintptr_t address) {
    constexpr std::uint64_t kFileOrShared = std::uint64_t{1} << 61U;
    if (!page_map_) page_map_ = Descriptor::open("/proc/self/pagemap", O_RDONLY);
    std::uint64_t entry = 0;
    read_at(page_map_.get(), std::as_writable_bytes(std::span(&entry, 1)),
            address / static_cast<std::uintptr_t>(getpagesize()) * sizeof entry, "the page map");
    return (entry & kFileOrShared) != 0;
  }

  Descriptor page_map_;
  FileMapping last_;
  Deadline::Clock::time_point began_ = Deadline::Clock::now();
  Deadline::Clock::duration wasted_{};
};

}  // namespace

void note_upload(std::span<std::byte> device, const std::byte* source) noexcept {
  failure_of([&] {
    const auto address = reinterpret_cast<std::uintptr_t>(source);
    const auto mapping = process_local<Guarded<MappedFiles>>().with(
        [&](MappedFiles& files) { return files.around(address); });
    if (mapping) {
      note_origin({device, mapping->path, mapping->offset + (address - mapping->start)});
    } else {
      forget_origins(device);
    }
  });
}

}  // namespace vramp::detail
