#pragma once

#include <memory>

#include "ipc/control.hpp"
#include "ipc/late_pin.hpp"
#include "protocol/client.hpp"
#include "protocol/lease.hpp"
#include "vramp/region.hpp"

namespace vramp::detail {

/// The bytes of a buffer or of a channel's slots. Arrays may keep them after the object has gone.
struct Payload {
  explicit Payload(Region memory) : region(std::move(memory)) {}

  /// Makes them usable by the streams of `user`.
  void prepare_for(Device& user) {
    if (region.device().kind() == DeviceKind::host)
      pin.ensure(user, {region.data(), region.size()});
  }

  Region region;
  LatePin pin;
};

/// What to make.
struct Blueprint {
  Traits traits;
  std::size_t body_bytes = 0;  ///< What follows the Control.
  Device* device = &Device::open("host");
  std::size_t bytes = 0;  ///< Of its payload, or of what a legacy handle shares.
};

/// This process's hold on a named buffer, event, channel or barrier. Thread-safe.
class NamedObject {
 public:
  static std::shared_ptr<NamedObject> create(std::string_view name, const Blueprint& blueprint,
                                             const CreateOptions& options);
  static std::shared_ptr<NamedObject> open(std::string_view name, Kind kind,
                                           const OpenOptions& options);

  /// `payload` is null unless this process has just made it.
  enum class Role { creator, user };
  NamedObject(Attachment attachment, std::shared_ptr<Payload> payload, Role role);

  [[nodiscard]] const std::string& name() const noexcept { return record_.name; }

  /// "channel 'frames'".
  [[nodiscard]] const std::string& title() const noexcept { return title_; }
  [[nodiscard]] const StorageRecord& record() const noexcept { return record_.storage; }
  [[nodiscard]] const Traits& traits() const noexcept { return record_.storage.traits; }

  /// Null if it has none.
  [[nodiscard]] const std::shared_ptr<Payload>& payload() const noexcept { return payload_; }

  /// Throws Error (forked).
  void require_own() const { guard_.check(title_); }
  [[nodiscard]] bool is_withdrawn() const noexcept {
    return control().withdrawn != 0 || lease_->retired();
  }

  [[nodiscard]] Control& control() const noexcept {
    return *reinterpret_cast<Control*>(mapping_.get());
  }

  /// Throws Error (keeper_failure) unless there are `bytes` of it.
  template <class Body>
  [[nodiscard]] Body& body(std::size_t bytes = sizeof(Body)) const {
    return *reinterpret_cast<Body*>(body_of(bytes));
  }

  /// Lets the streams of `device` store and await the words of the Control.
  void prepare_for(Device& device) {
    pin_.ensure(device, {mapping_.get(), mapping_.get_deleter().bytes});
  }

  /// The Control's file, opened anew so that it has locks of its own.
  [[nodiscard]] Descriptor open_for_locks() const;

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* start) const noexcept;
  };

  [[nodiscard]] std::byte* body_of(std::size_t bytes) const;

  BundleRecord record_;
  std::string title_;
  ForkGuard guard_;
  std::unique_ptr<Lease> lease_;
  Descriptor file_;
  std::unique_ptr<std::byte, Unmap> mapping_;
  LatePin pin_;
  std::shared_ptr<Payload> payload_;
};

}  // namespace vramp::detail
