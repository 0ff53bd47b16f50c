#pragma once

#include <filesystem>
#include <memory>

#include "base/mutex.hpp"
#include "protocol/client.hpp"
#include "protocol/lease.hpp"
#include "vramp/device.hpp"

namespace vramp::detail {

/// This process's tie to a bundle that it has mapped. An image cannot hold that tie on a GPU, so it
/// can be undone and made again while the process is suspended. Thread-safe.
class BundleLease {
 public:
  /// `addresses` are where the attachment's pieces are mapped.
  static std::shared_ptr<BundleLease> take(Attachment attachment, Device& device,
                                           std::span<std::byte> addresses);

  /// Lets go of all bundles on GPUs, and returns the files from which they can be had again. Throws
  /// Error, with nothing changed, if a bundle's files have changed or other GPU memory is shared.
  static std::vector<std::filesystem::path> detach_all();

  /// For a process that has come from an image, whose files have been found unchanged.
  static void trust_files_as_they_are();

  /// Loads what is no longer resident. Call it before the process's memory is mapped again.
  static void reattach_all();

  BundleLease(Attachment attachment, Device& device, std::span<std::byte> addresses);

 private:
  void hold(Attachment attachment) REQUIRES(mutex_);
  [[nodiscard]] std::vector<int> descriptors_of_mappings() const;
  std::vector<std::filesystem::path> find_files();
  void detach();
  void reattach();

  Device& device_;
  std::span<std::byte> addresses_;
  Mutex mutex_;
  BundleRecord bundle_ GUARDED_BY(mutex_);
  std::unique_ptr<Lease> lease_ GUARDED_BY(mutex_);  // Null while it is detached.
};

}  // namespace vramp::detail
