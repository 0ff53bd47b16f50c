#pragma once

#include <atomic>
#include <list>
#include <thread>

#include "base/mutex.hpp"
#include "base/settings.hpp"
#include "protocol/room.hpp"
#include "saving/image_folder.hpp"
#include "snapshot/worker_link.hpp"
#include "suspend/transaction.hpp"

namespace vramp::detail {

/// Has the workers fill a saved tree's GPU memory while CRIU restores its processes. The restore
/// depends on it for nothing: each process checks what it is handed, and copies the rest itself. So
/// failures are only logged. Destruction gives up what has not been handed over.
class HeadStart {
 public:
  /// `room` is the claim for all of the tree. It is this object's to use until hand_over().
  HeadStart(const ImageFolder& image, const GpuMoves& moves, RoomClaim& room, WorkerPolicy policy);
  HeadStart(const HeadStart&) = delete;
  HeadStart& operator=(const HeadStart&) = delete;
  ~HeadStart() { stop(); }

  /// Waits a moment for the pieces that are being filled, and gives each process those that are
  /// done.
  void hand_over(Transaction& transaction);

 private:
  struct Filling {
    WakePlan plan;
    std::vector<Descriptor> filled{};
    std::uint64_t filled_bytes = 0;
    std::thread thread{};
  };

  void fill(Filling& filling, std::size_t most_pieces);

  /// Returns nothing if the worker has gone, or is still silent `grace` after stop().
  std::optional<Packet> await_reply(WorkerLink& worker, std::chrono::milliseconds grace) const;
  void tell_keeper(const std::string& uuid, std::uint64_t more_bytes);
  void stop() noexcept;

  std::filesystem::path state_;
  std::list<Filling> fillings_;
  std::atomic<bool> is_stopping_{false};

  Mutex mutex_;
  RoomClaim& room_ GUARDED_BY(mutex_);
  GpuBytes filled_ GUARDED_BY(mutex_);
};

}  // namespace vramp::detail
