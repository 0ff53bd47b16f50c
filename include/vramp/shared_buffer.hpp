#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "vramp/device.hpp"
#include "vramp/sharing.hpp"

namespace vramp {

namespace detail {
struct BufferState;
}

/// What those who open a buffer may do. Its creator may always write.
enum class Others { read, write };

/// An array that several processes have at once. Nothing orders their uses of it; see SharedEvent.
/// A handle, and thread-safe. The last copy's destruction waits for the device's queued work.
class SharedBuffer {
 public:
  /// It starts as zeros.
  static SharedBuffer create(std::string_view name, Device& device, const ArrayType& type,
                             Others others = Others::write, const CreateOptions& options = {});

  /// Shares memory from cudaMalloc, at any address in it, without a copy. That takes a legacy IPC
  /// handle: the name goes with this object, the caller keeps the memory allocated for as long as
  /// others use it, and neither end can be suspended meanwhile. Others::read is only advice here.
  static SharedBuffer publish(std::string_view name, void* data, const ArrayType& type,
                              Others others = Others::write, const Deadline& deadline = {});

  static SharedBuffer open(std::string_view name, const OpenOptions& options = {});

  /// A device address.
  [[nodiscard]] void* data() const noexcept;
  [[nodiscard]] std::size_t bytes() const noexcept;
  [[nodiscard]] const ArrayType& type() const noexcept;
  [[nodiscard]] Device& device() const noexcept;

  /// A write then faults: it ends the CUDA context, or the host process.
  [[nodiscard]] bool read_only() const noexcept;

 private:
  explicit SharedBuffer(std::shared_ptr<const detail::BufferState> state) noexcept;

  std::shared_ptr<const detail::BufferState> state_;
};

}  // namespace vramp
