#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "base/descriptor.hpp"

// Processes that share memory by themselves, as NCCL's ranks do, agree on its suspension through a
// memory file of the exporter's. The file has a row for each piece of memory, and holds the bytes
// while they are off the GPU. Each member has opened the file for itself, and shows its state by
// locks on single bytes, so the kernel forgets a member that dies.
//
//   running    Shared. Held unless the member is parked.
//   away       Shared. Held from parking until the member has all of the memory again.
//   waking     Shared. Held while the member waits for the others.
//   a row's    Exclusive. Its holder is the owner, which makes that memory again.
//
// Two rules keep every byte. A member lets go of memory only while it has `running` to itself, and
// only once the bytes are saved. And a member runs again only when nobody holds `away`.

namespace vramp::detail {

/// The name of such a file, before its number. Another layout needs another name.
inline constexpr std::string_view kShareTableLabel = "vramp-shares-1-";

/// One process's membership of such a file. Thread-safe.
class ShareTable {
 public:
  static constexpr std::uint64_t kRows = std::uint64_t{1} << 20U;

  struct Row {
    std::uint64_t generation = 0;  ///< Tells which memory is the right one; 0 if none is.
    std::uint64_t maker = 0;       ///< The number of the process that made that memory.
    std::uint64_t saved_in_epoch = 0;
    std::uint64_t saved_at = 0;  ///< An offset in the file.
  };

  /// Words of a row that are written while the members run. While either is not 0, something that
  /// vramp cannot move may have the memory, so no member may let go of it.
  enum class Pin : std::uint8_t {
    unseen_imports,  ///< The exporter's descriptors, less the imports that vramp has seen.
    other_uses,      ///< Set once a member has lent it to a device or to another API.
  };

  static std::shared_ptr<ShareTable> create();

  /// `file` is from open_for_newcomer(). A process joins a table only once.
  static std::shared_ptr<ShareTable> join(std::uint64_t number, Descriptor file);
  static std::vector<std::shared_ptr<ShareTable>> all_joined();

  ShareTable(std::uint64_t number, Descriptor file) : number_(number), file_(std::move(file)) {}

  /// Its holder counts as running at once, so nobody lets go of memory while it is on its way.
  [[nodiscard]] Descriptor open_for_newcomer() const;

  [[nodiscard]] std::uint64_t number() const noexcept { return number_; }
  [[nodiscard]] int fd() const noexcept { return file_.get(); }

  [[nodiscard]] Row row(std::uint64_t index) const;
  void set_row(std::uint64_t index, const Row& row) const;
  [[nodiscard]] std::uint64_t pin(std::uint64_t index, Pin which) const;
  void set_pin(std::uint64_t index, Pin which, std::uint64_t value) const;
  [[nodiscard]] bool try_to_own(std::uint64_t index) const;
  void disown(std::uint64_t index) const noexcept;

  /// Whether the file has the row's bytes, and no member has run since they were saved.
  [[nodiscard]] bool is_saved(const Row& row) const { return row.saved_in_epoch == epoch(); }
  [[nodiscard]] std::uint64_t epoch() const;

  /// Makes room at the end of the file, and returns its offset. Call it only while alone.
  [[nodiscard]] std::uint64_t append(std::uint64_t bytes) const;

  // These follow a member through a suspension, in this order.

  /// Also ends a time alone, and a wake that has failed.
  void note_parked() const noexcept;

  /// False while another member runs, or is alone.
  [[nodiscard]] bool try_to_be_alone() const;

  /// False while another member is alone.
  [[nodiscard]] bool try_to_begin_waking() const;
  void note_attached(bool is_attached) const;
  [[nodiscard]] bool are_others_attached() const noexcept;

  /// Call it before the member runs. It discards the saved bytes.
  void finish_waking() const;

  [[nodiscard]] bool is_another_waking() const noexcept;

 private:
  std::uint64_t number_;
  Descriptor file_;
};

}  // namespace vramp::detail
