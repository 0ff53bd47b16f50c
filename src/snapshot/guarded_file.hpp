#pragma once

#include <memory>
#include <optional>
#include <thread>

#include "base/mutex.hpp"
#include "snapshot/savings.hpp"
#include "snapshot/shared_source.hpp"

namespace vramp::detail {

/// A file that goes on reading as it did when it was opened, even if it is deleted, replaced,
/// truncated or overwritten. See guard_protocol.hpp. Thread-safe.
class GuardedFile {
 public:
  /// Throws Error if it cannot be opened, if the process has a POSIX lock on it or few descriptors
  /// left, or if it cannot be guarded and files are not trusted.
  GuardedFile(std::string path, SavePurpose purpose);
  GuardedFile(const GuardedFile&) = delete;
  GuardedFile& operator=(const GuardedFile&) = delete;
  ~GuardedFile();

  /// As it was when it was opened. Nothing if a later change might leave the stamp the same.
  [[nodiscard]] const std::optional<FileStamp>& stamp() const noexcept { return stamp_; }

  /// False if the file may have been written since it was opened, and no copy was rescued.
  [[nodiscard]] bool is_intact();

  /// The file itself, and never a rescued copy.
  [[nodiscard]] const SharedSource& as_source() const noexcept { return original_; }

  /// False if the file ends first. Throws Error.
  [[nodiscard]] bool read(std::span<std::byte> target, std::uint64_t offset);

 private:
  using SharedDescriptor = std::shared_ptr<const Descriptor>;

  struct State {
    SharedDescriptor contents;  ///< The file, or the guard's copy.
    SharedDescriptor guard;     ///< Null while there is none.
    SharedDescriptor lease;     ///< The last guard's.
    bool is_copy = false;

    static State of_copy(Descriptor copy) {
      return {std::make_shared<Descriptor>(std::move(copy)), nullptr, nullptr, true};
    }
  };

  /// Returns the state with a guard, which it starts if there is none.
  [[nodiscard]] State with_guard(SharedDescriptor file) const;

  State state();
  bool try_rescue_without_guard();
  void receive_notice();
  void stay_guarded();

  std::string path_;
  bool shares_lease_;  // A saved image cannot hold one.
  SharedSource original_;
  std::optional<FileStamp> stamp_;
  Descriptor stop_;
  Mutex mutex_;
  State state_ GUARDED_BY(mutex_);
  Descriptor spare_ GUARDED_BY(mutex_);  // It keeps a place for the copy's descriptor.
  std::thread watcher_;
};

}  // namespace vramp::detail
