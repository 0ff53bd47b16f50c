#pragma once

#include <string>
#include <vector>

#include "base/fields.hpp"
#include "device/gpu_usage.hpp"
#include "suspend/agent_protocol.hpp"
#include "transfer/source_file.hpp"

// What an image says about itself. This is a stored format, which docs/image-format.md describes.
// A field's number never changes its meaning.

namespace vramp::detail {

/// It rises only for a change that an older vramp must not pass over.
inline constexpr std::uint32_t kImageVersion = 1;

/// The `vramp run` that started a tree, as it would be given again.
struct Invocation {
  std::vector<std::string> arguments;
  std::vector<std::string> environment;
  std::string folder;
  std::uint64_t options_end = 0;  ///< Where in the arguments a further option would go.
  std::string parking_folder{};   ///< The folder given with `--to`, or empty.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.arguments), field(2, self.environment), field(3, self.folder),
                      field(4, self.options_end), field(5, self.parking_folder));
  }
};

/// A file whose contents the image depends on.
struct CheckedFile {
  std::string path;
  FileStamp stamp{};
  std::uint64_t checksum = 0;  ///< See saving/checksums.hpp.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.path), field(2, self.stamp), field(3, self.checksum));
  }
};

struct Ownership {
  std::uint32_t user = 0;
  std::uint32_t group = 0;
  std::uint32_t mode = 0;

  static auto fields(auto& self) {
    return std::tuple(field(1, self.user), field(2, self.group), field(3, self.mode));
  }
};

struct FilePart {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;

  auto operator<=>(const FilePart&) const = default;

  static auto fields(auto& self) { return std::tuple(field(1, self.offset), field(2, self.bytes)); }
};

/// A file of the program's that is in the image.
struct HeldFile {
  enum class Return : std::uint8_t {
    in_memory = 0,   ///< The program gets a memory file in its place.
    in_image = 1,    ///< The program reads the image's own file.
    if_missing = 2,  ///< It is put back at its path, unless a file is there.
    always = 3,      ///< It is put back at its path, in place of any file that differs.
  };

  std::string path;  ///< Where the program had it.
  Return returns = Return::in_memory;
  std::string criu_id{};  ///< Empty if CRIU opens it by its path.
  Ownership ownership{};
  std::uint64_t bytes = 0;
  std::vector<FilePart> parts{};  ///< The image's file has these, one after the other.
  std::string stored_as{};

  static auto fields(auto& self) {
    return std::tuple(field(1, self.path), field(2, self.returns), field(3, self.criu_id),
                      field(4, self.ownership), field(5, self.bytes), field(6, self.parts),
                      field(7, self.stored_as));
  }
};

/// A temporary folder, or a named pipe in one.
struct HeldFolder {
  std::string path;
  Ownership ownership;
  bool is_pipe = false;

  static auto fields(auto& self) {
    return std::tuple(field(1, self.path), field(2, self.ownership), field(3, self.is_pipe));
  }
};

/// A TCP socket that listens.
struct Listener {
  std::string address;  ///< In hexadecimal, as /proc/net/tcp and tcp6 give it.
  std::uint32_t port = 0;

  static auto fields(auto& self) { return std::tuple(field(1, self.address), field(2, self.port)); }
};

/// A process that the driver has checkpointed.
struct SavedMember {
  std::int32_t pid = 0;
  bool only_uses_nvml = false;  ///< So it needs no room, and is restored at once.
  Footprint footprint{};
  std::vector<BytesOnGpu> regions{};

  static auto fields(auto& self) {
    return std::tuple(field(1, self.pid), field(2, self.only_uses_nvml), field(3, self.footprint),
                      field(4, self.regions));
  }
};

struct ImageManifest {
  static constexpr RecordKind kKind = RecordKind::image_manifest;

  std::uint32_t version = kImageVersion;
  std::string state;  ///< The name of the folder that has all the rest.
  std::string name;
  Invocation invocation;
  std::string keeper_directory;
  std::int64_t monotonic_ns = 0;

  std::vector<std::int32_t> pids;        ///< The tree's root first.
  std::vector<std::int32_t> thread_ids;  ///< Those of the pids too.
  std::vector<SavedMember> members;
  GpuInventory machine;  ///< Empty without members.

  std::vector<CheckedFile> contents;      ///< By their names in `state`.
  std::vector<CheckedFile> dependencies;  ///< The models, libraries and open files outside it.
  std::vector<std::string> models;        ///< Those of them that the wake will read.
  std::vector<HeldFile> held_files;
  std::vector<HeldFolder> held_folders;  ///< Parents before their children.

  std::vector<Listener> listeners;
  std::vector<std::uint64_t> standard_pipes;  ///< Inodes, for stdin, stdout and stderr.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.version), field(2, self.state), field(3, self.name),
                      field(4, self.invocation), field(5, self.keeper_directory),
                      field(6, self.monotonic_ns), field(7, self.pids), field(8, self.thread_ids),
                      field(9, self.members), field(10, self.machine), field(11, self.contents),
                      field(12, self.dependencies), field(13, self.held_files),
                      field(14, self.held_folders), field(15, self.listeners),
                      field(16, self.standard_pipes), field(17, self.models));
  }
};

}  // namespace vramp::detail
