#include "io/gds_reads.hpp"

#include <map>

#include "base/text.hpp"
#include "vramp/batch.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {

void read_by_gds(Device& gpu, std::span<const FileRange> ranges, const TransferControl& control) {
  constexpr std::size_t kEntryBytes = 64 * kMiB;
  std::map<const SourceFile*, File> files;
  std::vector<BatchEntry> entries;
  std::vector<const SourceFile*> sources;
  std::uint64_t total = 0;
  for (const FileRange& range : ranges) {
    if (!files.contains(range.file)) {
      const int direct = range.file->direct_descriptor();
      while_trying(quote(range.file->path().native()), [&] {
        files.emplace(
            range.file,
            File::from_descriptor(direct >= 0 ? direct : range.file->descriptor(), Engine::gds));
      });
    }
    for (std::size_t at = 0; at < range.bytes; at += kEntryBytes) {
      entries.push_back({Opcode::read, files.at(range.file), range.target + at,
                         std::min(kEntryBytes, range.bytes - at), range.offset + at,
                         entries.size()});
      sources.push_back(range.file);
    }
    total += range.bytes;
  }
  Batch batch(entries.size() + 1);
  batch.submit(entries);
  for (std::uint64_t done = 0; done < total;) {
    control.check(gpu.name());
    for (const BatchEvent& event :
         batch.status(entries.size(), SIZE_MAX, std::chrono::milliseconds(50))) {
      done += event.bytes;
      if (event.bytes == entries[event.cookie].bytes) continue;
      const SourceFile& source = *sources[event.cookie];
      source.require_unchanged();
      const std::error_code code = event.error ? event.error : OpError::io_error;
      throw Error(
          code, source.path(),
          text("libcufile cannot read {}: {}", quote(source.path().native()), code.message()));
    }
    if (control.progress) control.progress(done, total);
  }
}

}  // namespace vramp::detail
