#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "saving/image_folder.hpp"
#include "snapshot/worker_protocol.hpp"
#include "suspend/transaction.hpp"

namespace vramp::detail {

/// Has the workers fill a saved tree's GPU memory while CRIU restores its processes. The restore
/// depends on it for nothing: each process checks what it is handed, and copies the rest itself.
/// The caller has claimed the room. Destruction gives up what has not been handed over.
class HeadStart {
 public:
  HeadStart(const ImageFolder& image, const GpuMoves& moves);
  HeadStart(const HeadStart&) = delete;
  HeadStart& operator=(const HeadStart&) = delete;
  ~HeadStart() { stop(); }

  /// Waits only for the pieces that are being filled, and gives each process those that are done.
  void hand_over(Transaction& transaction);

 private:
  struct Filling {
    WakePlan plan;
    std::vector<Descriptor> filled{};
    std::thread thread{};
  };

  void fill(const WakePlan& plan, std::vector<Descriptor>& filled) const;
  void stop() noexcept;

  std::filesystem::path state_;
  std::vector<Filling> fillings_;
  std::atomic<bool> is_stopping_{false};
};

}  // namespace vramp::detail
