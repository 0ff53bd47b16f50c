#include "model/private_load.hpp"

#include <utility>

#include "base/sizes.hpp"
#include "device/account.hpp"
#include "memory/reserved_bytes.hpp"
#include "model/folder.hpp"
#include "model/tensor_memory.hpp"
#include "protocol/room.hpp"
#include "vramp/bundle.hpp"

namespace vramp {
namespace detail {
namespace {

/// Freeing a block waits for the device, so neighbours smaller than this share one.
constexpr std::size_t kSmallTensor = kMiB;

class TensorBlock final : public TensorMemory {
 public:
  TensorBlock(Manager& manager, Reservation& from, std::size_t bytes)
      : manager_(manager), address_(static_cast<std::byte*>(from.allocate(bytes, {}))) {}
  ~TensorBlock() override { std::ignore = manager_.deallocate(address_, {}); }

  [[nodiscard]] bool read_only() const noexcept override { return false; }
  [[nodiscard]] std::byte* address() const noexcept { return address_; }

 private:
  Manager& manager_;
  std::byte* address_;
};

/// The blocks follow each other. There is at least one, and none is empty.
std::vector<std::shared_ptr<TensorBlock>> allocate_blocks(std::span<const TensorInfo> tensors,
                                                          Device& device,
                                                          const LoadOptions& options) {
  Manager& manager = Manager::of(device);
  Reservation whole =
      reserve(manager.allocator(), std::max(region_bytes_for(tensors), kTensorAlignment),
              {options.tag, options.deadline}, Allocator::Purpose::model);
  std::vector<std::shared_ptr<TensorBlock>> blocks;
  const auto close_block = [&](std::size_t bytes, std::size_t end) {
    blocks.push_back(std::make_shared<TensorBlock>(manager, whole, bytes));
    blocks.back()->end = end;
  };
  std::size_t gathered = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::size_t bytes = round_up(tensors[i].bytes, kTensorAlignment);
    if (gathered > 0 && bytes > 0 && std::max(gathered, bytes) >= kSmallTensor)
      close_block(std::exchange(gathered, 0), i);
    gathered += bytes;
  }
  close_block(whole.remaining(), tensors.size());
  return blocks;
}

/// The pool may have the room already, so the keeper is asked only once it has not.
std::vector<std::shared_ptr<TensorBlock>> allocate_with_room(std::span<const TensorInfo> tensors,
                                                             const std::filesystem::path& path,
                                                             Device& device,
                                                             const LoadOptions& options) {
  std::optional<RoomClaim> room;
  try {
    return allocate_blocks(tensors, device, options);
  } catch (const OutOfMemory& error) {
    if (device.kind() == DeviceKind::host || error.limit() != Limit::device) throw;
    if (account() != nullptr) {
      const GatePass pass;
      if (!account()->await_room(device, region_bytes_for(tensors))) throw;
    } else if (room = RoomClaim::for_memory("loading " + shown_path(path), device,
                                            region_bytes_for(tensors), options.deadline);
               !room || !room->is_granted()) {
      throw;
    }
  }
  return allocate_blocks(tensors, device, options);
}

}  // namespace

Bundle make_private_bundle(const OpenCheckpoint& checkpoint, std::vector<TensorInfo> tensors,
                           const std::filesystem::path& path, Device& device,
                           const LoadOptions& options,
                           const std::function<void(const Layout&)>& fill) {
  const auto blocks =
      naming_the_model(path, [&] { return allocate_with_room(tensors, path, device, options); });
  std::byte* const base = blocks.front()->address();
  Layout layout = lay_out(checkpoint, std::move(tensors), base);
  naming_the_model(path, [&] {
    const Allocator::KeptAwake awake(Manager::of(device).allocator(), options.tag);
    fill(layout);
  });
  const auto table = std::make_shared<TensorTable>(device, base, std::move(layout.manifest));
  table->tag = options.tag;
  std::size_t position = 0;
  for (const auto& block : blocks) {
    block->table = table;
    for (; position < block->end; ++position) {
      // An empty tensor, too, has to point at memory that is there.
      Placement& tensor = table->manifest[position];
      if (tensor.bytes == 0) tensor.offset = static_cast<std::uint64_t>(block->address() - base);
    }
  }
  return Bundle({blocks.begin(), blocks.end()});
}

}  // namespace detail

Bundle load_file(const std::filesystem::path& path, Device& device, const LoadOptions& options) {
  using namespace detail;
  OpenCheckpoint checkpoint = naming_the_model(path, [&] { return OpenCheckpoint::open(path); });
  std::vector<TensorInfo> tensors = std::move(checkpoint.info.tensors);
  return make_private_bundle(
      checkpoint, std::move(tensors), path, device, options,
      [&](const Layout& layout) { read_ranges(checkpoint, layout.ranges, device, options); });
}

}  // namespace vramp
