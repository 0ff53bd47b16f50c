#pragma once

#include <xxhash.h>

#include <filesystem>
#include <vector>

#include "base/fields.hpp"
#include "base/text.hpp"
#include "transfer/source_file.hpp"

// The worker is a process with a context on one GPU, which wakes other processes' memory for them.
// It keeps their sources pinned: the page cache of model files, and kept copies. So it can fill new
// GPU memory with no help from a CPU, and while the driver is still restoring the client. It hands
// that memory over as a descriptor. For a process that CRIU is still restoring, it reads the files
// through the pipeline instead, since they are needed only once and may not be in the page cache.
//
// A client depends on it for nothing. The client keeps its own way to every source, checks what it
// is handed against its fingerprints, and copies by itself whatever the worker does not.
//
// Clients start it, as `vramp-keeper --worker DIRECTORY/UUID`. It ends when its last client has
// gone, when it has nothing to pin or to read, and when the keeper wants its room or has gone.
// Replies come in the order of the requests.

namespace vramp::detail {

inline constexpr std::string_view kWorkerArgument = "--worker";

/// `name` is the keeper's directory, with the GPU's UUID as one more part.
inline std::filesystem::path worker_address(const std::string& name) {
  return '\0' + text("vramp-worker-{:016x}", XXH3_64bits(name.data(), name.size()));
}

struct OfferedSource {
  FileStamp stamp;       ///< Sources with the same one are pinned once.
  bool is_copy = false;  ///< As in SharedSource.

  bool operator==(const OfferedSource&) const = default;

  static auto fields(auto& self) {
    return std::tuple(field(1, self.stamp), field(2, self.is_copy));
  }
};

struct WorkerCopy {
  std::uint32_t source = 0;  ///< Its position in the last offer or read_from.
  std::uint64_t offset = 0;  ///< In that.
  std::uint64_t target = 0;  ///< The offset in the new memory.
  std::uint64_t bytes = 0;

  static auto fields(auto& self) {
    return std::tuple(field(1, self.source), field(2, self.offset), field(3, self.target),
                      field(4, self.bytes));
  }
};

/// The new memory for one mapping.
struct WorkerPiece {
  std::uint64_t bytes = 0;
  std::vector<WorkerCopy> copies;

  static auto fields(auto& self) { return std::tuple(field(1, self.bytes), field(2, self.copies)); }
};

/// What the worker can fill on one GPU for a saved process, before that exists again. Images hold
/// this record, so it and its parts are a stored format.
struct WakePlan {
  static constexpr RecordKind kKind = RecordKind::wake_plan;

  std::int32_t pid = 0;
  std::string uuid;
  std::vector<std::string> sources{};  ///< Paths. Those of the image's own files are relative.
  std::vector<WorkerPiece> pieces{};   ///< The process takes any number of the first ones.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.pid), field(2, self.uuid), field(3, self.sources),
                      field(4, self.pieces));
  }
};

struct WorkerRequest {
  static constexpr RecordKind kKind = RecordKind::worker_request;

  /// So that a request fits in a packet.
  static constexpr std::size_t kMostSources = 200;
  static constexpr std::size_t kMostCopies = 560;

  enum class Verb : std::uint8_t {
    offer = 0,        ///< Replaces the client's sources, and has their descriptors. No reply.
    list_pinned = 1,  ///< Asks which of them are ready.
    fill = 2,         ///< Asks for new memory of `bytes`, with `copies` in it.

    /// Later fills read the files that come with this. The reply comes once the worker can fill.
    read_from = 3,
  };

  Verb verb = Verb::offer;
  std::vector<OfferedSource> sources{};
  std::uint64_t bytes = 0;
  std::vector<WorkerCopy> copies{};

  /// The memory is made only if this much stays free. A restore without its room would be fatal.
  std::uint64_t leave_free = 0;

  static auto fields(auto& self) {
    return std::tuple(field(1, self.verb), field(2, self.sources), field(3, self.bytes),
                      field(4, self.copies), field(5, self.leave_free));
  }
};

/// After a fill it has the memory's descriptor, unless the worker could not do that.
struct WorkerReply {
  static constexpr RecordKind kKind = RecordKind::worker_reply;

  std::vector<std::uint32_t> pinned{};  ///< Positions in the last offer.

  static auto fields(auto& self) { return std::tuple(field(1, self.pinned)); }
};

}  // namespace vramp::detail
