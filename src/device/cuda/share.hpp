#pragma once

#include <atomic>
#include <compare>
#include <functional>
#include <map>
#include <memory>

#include "base/fields.hpp"
#include "device/cuda/driver.hpp"
#include "device/share_table.hpp"
#include "vramp/device.hpp"

namespace vramp::detail {

/// Names a share in all processes, for as long as any has it.
struct ShareKey {
  std::uint64_t exporter = 0;  ///< The number of the process that first exported it.
  std::uint64_t serial = 0;

  auto operator<=>(const ShareKey&) const = default;

  static auto fields(auto& self) {
    return std::tuple(field(1, self.exporter), field(2, self.serial));
  }
};

/// A process's hold on one piece of memory that the driver could not restore after a checkpoint:
/// memory that programs share by themselves, or virtual memory on the host. A suspension replaces
/// the memory behind it, as device/share_table.hpp describes. A process has one for each piece,
/// however often it maps that. Thread-safe.
class Share {
 public:
  struct Memory {
    std::size_t bytes = 0;
    CUmemAllocationProp properties{};
    CUmemGenericAllocationHandle handle = 0;  ///< One reference, which the share releases.
    std::uint64_t generation = 0;
  };

  /// For memory that this process holds alone so far. It takes over the reference unless it throws,
  /// and calls no driver. `handed` stands in for exports of memory that another process has made.
  static std::shared_ptr<Share> create(Device& gpu, Memory memory, Descriptor handed = {});

  /// For memory that the process has just imported. If it has that share already, the reference is
  /// released.
  static std::shared_ptr<Share> join(ShareKey key, std::shared_ptr<ShareTable> table, Device& gpu,
                                     Memory memory);

  /// Null if this process does not have it. The last holder calls the driver, as it does with
  /// all().
  static std::shared_ptr<Share> find(ShareKey key);
  static std::vector<std::shared_ptr<Share>> all();

  /// For threads that must never be a last holder. `visit` runs under a lock.
  static void visit_all(const std::function<void(Share&)>& visit);

  Share(ShareKey key, std::shared_ptr<ShareTable> table, Device& gpu, const Memory& memory);
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  ~Share();

  [[nodiscard]] ShareKey key() const noexcept { return key_; }
  [[nodiscard]] const ShareTable& table() const noexcept { return *table_; }
  [[nodiscard]] std::uint64_t row_index() const noexcept { return key_.serial % ShareTable::kRows; }
  [[nodiscard]] std::size_t size() const noexcept { return bytes_; }
  [[nodiscard]] const CUmemAllocationProp& properties() const noexcept { return properties_; }

  /// The GPU whose context makes the calls. The memory may be on another, or on the host.
  [[nodiscard]] Device& gpu() const noexcept { return gpu_; }

  /// The GPU whose room it takes; null for host memory.
  [[nodiscard]] Device* home() const noexcept { return home_; }

  /// Both are 0 while it has no memory.
  [[nodiscard]] CUmemGenericAllocationHandle handle() const noexcept { return handle_; }
  [[nodiscard]] std::uint64_t generation() const noexcept { return generation_; }

  [[nodiscard]] bool is_owned() const noexcept { return is_owned_; }

  /// True if this process is the owner, which it becomes if the last one has gone.
  bool try_to_own();

  /// See ShareTable::Pin. The first two are for the exporter.
  void note_export();
  void note_import();
  void note_other_use() const { table_->set_pin(row_index(), ShareTable::Pin::other_uses, 1); }
  [[nodiscard]] bool is_pinned_by(ShareTable::Pin pin) const {
    return table_->pin(row_index(), pin) != 0;
  }

  /// Only the process that has made the memory can.
  [[nodiscard]] Descriptor export_descriptor();

  // The rest is for a suspension, with the gate closed and nothing mapped.

  void release_memory() noexcept;

  /// New memory, with any contents. Its generation is 0 until publish(). Throws OutOfMemory.
  void make_memory();

  /// Tells the other members that this process's memory is the right one.
  void publish();
  void import_memory(const Descriptor& memory, std::uint64_t generation);

 private:
  ShareKey key_;
  std::shared_ptr<ShareTable> table_;
  Device& gpu_;
  Device* home_;
  std::size_t bytes_;
  CUmemAllocationProp properties_;
  std::atomic<CUmemGenericAllocationHandle> handle_;
  std::atomic<std::uint64_t> generation_;
  std::atomic<bool> is_owned_{false};
  Mutex mutex_;  // It keeps the memory from going during an export.
  Descriptor handed_ GUARDED_BY(mutex_);
  std::uint64_t unseen_imports_ GUARDED_BY(mutex_) = 0;
};

/// A random number, by which other processes know this one. It fits a file offset.
std::uint64_t own_share_number();

}  // namespace vramp::detail
