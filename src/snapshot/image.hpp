#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "base/random.hpp"
#include "base/settings.hpp"
#include "device/mappings.hpp"
#include "snapshot/waking.hpp"

namespace vramp::detail {

/// Takes what vramp has mapped on one GPU off it, in whole or in parts, and puts it back. From
/// select() to finish() the gate is closed and the GPU idle. Only for threads that are exempt from
/// the gate, one at a time.
class Image {
 public:
  /// Throws Error if a setting is wrong.
  explicit Image(Device& gpu) : gpu_(gpu) {}

  struct Destination {
    std::filesystem::path folder{};  ///< Empty for host memory.
    bool keeps_copy = false;
  };

  /// Chooses what the next save takes, from those of `mappings` that have not been saved. That is
  /// all of them, or with `bytes` the private ones that are cheapest to save, until they have that
  /// many. Returns the room that all copies will take after that save.
  std::uint64_t select(std::vector<Mapping> mappings, std::optional<std::uint64_t> bytes,
                       const Deadline& deadline, SavePurpose purpose = SavePurpose::parking);

  /// Copies the chosen private memory, and changes nothing on the GPU.
  /// Returns the bytes that it had to copy.
  std::uint64_t save(const Destination& destination, const Deadline& deadline);

  /// Takes all that has been saved off the GPU. None of it may be off already.
  void evacuate() noexcept;

  /// Both in one, a part at a time, and calls `freed` after each. If it throws, wake() brings back
  /// what has left, and another call goes on with the rest.
  std::uint64_t save_and_evacuate(const Destination& destination,
                                  const std::function<void()>& freed);

  /// The private memory that has been saved, and that wake() therefore needs room for.
  [[nodiscard]] std::uint64_t saved_bytes() const noexcept;
  [[nodiscard]] bool has_saved() const noexcept { return !saved_.empty(); }

  /// Has the worker pin what has been saved, if that is worth its context. These two call no
  /// driver.
  void offer_to_worker();
  void leave_worker() noexcept;
  [[nodiscard]] bool has_worker() const noexcept { return worker_.is_connected(); }

  /// Has the worker begin what wake() ends, while the process is restored into `leave_free`.
  void begin_waking(std::uint64_t leave_free);
  [[nodiscard]] bool has_begun_waking() const noexcept { return waking_ && waking_->has_begun(); }
  void cancel_waking() noexcept { waking_ = nullptr; }

  /// What the worker can fill while CRIU restores this process. It has no pieces if that is not
  /// worth a context.
  WakePlan plan_wake();

  /// Begins a wake from the first pieces of that plan.
  void take_filled(std::vector<Descriptor> filled);

  /// Returns the bytes that it copied. If it throws, all is off the GPU again and nothing is lost.
  std::uint64_t wake();

  /// The copy stays until drop_copy(), for the next save to compare with.
  void finish() noexcept;
  void drop_copy() noexcept;

  [[nodiscard]] const Savings& savings() const noexcept { return snapshot_.savings(); }
  [[nodiscard]] CopyStore::Room room() const { return snapshot_.copies().room(); }

 private:
  void refresh(std::span<const Mapping> mappings);
  [[nodiscard]] double cost_of(const Mapping& mapping) const;
  std::vector<Packing> measure(std::span<std::byte* const> chunks);
  [[nodiscard]] bool is_worth_a_worker(std::uint64_t bytes) const;
  [[nodiscard]] CopyPlace place_for(const Destination& destination) const;

  Device& gpu_;
  Snapshot snapshot_;
  std::vector<Mapping> chosen_;
  std::vector<Mapping> saved_;
  std::uint64_t fingerprint_key_ = unpredictable_number();
  bool is_refreshed_ = false;
  SavePurpose purpose_ = SavePurpose::parking;
  bool compresses_ = compression_setting();
  WorkerPolicy worker_policy_ = worker_setting();
  WorkerLink worker_;
  std::unique_ptr<Waking> waking_;
};

}  // namespace vramp::detail
