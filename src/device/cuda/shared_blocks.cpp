#include "device/cuda/shared_blocks.hpp"

#include <array>
#include <bit>

#include "base/log.hpp"
#include "base/text.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/share_exchange.hpp"
#include "device/mappings.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

constexpr auto kHandleMagic = std::to_array("vramp-ipc-2\0\0\0\0");

/// The 64 bytes of a CUipcMemHandle. Another layout or protocol needs another magic.
struct SharedBlock {
  std::array<char, 16> magic = kHandleMagic;
  std::uint64_t exporter = 0;  // A random number, which names its socket.
  std::uint64_t start = 0;     // This and the id are the exporter's.
  std::uint64_t id = 0;
  std::uint64_t bytes = 0;
  std::uint64_t offset_in_region = 0;
  std::uint64_t region_bytes = 0;
};

void map_pieces(const SharedBlock& shared, ShareSource& exporter, Device& gpu,
                std::span<std::byte> region, std::size_t& mapped) {
  while (mapped < region.size()) {
    const auto piece = region.subspan(mapped, std::min(kProgramPieceBytes, region.size() - mapped));
    auto share = exporter.join(PieceName{shared.start, shared.id, mapped}, gpu);
    if (!share || share->size() != piece.size())
      throw Error(Errc::not_found, "handle", "the exporter no longer has that memory");
    map_by_handle(context_of(gpu.backend()), piece, share->handle());
    mapped += piece.size();
    register_mapping({&gpu, piece, Access::read_write, {}, {}, {}, {}, std::move(share)});
  }
  gpu.backend().set_access(region, Access::read_write);
}

void unmap_region(Backend& gpu, std::span<std::byte> region, std::size_t mapped) noexcept {
  const GatePass pass;
  if (mapped > 0) gpu.unmap(region.first(mapped));
  for (std::size_t at = 0; at < mapped; at += kProgramPieceBytes) unregister_mapping(&region[at]);
  gpu.unreserve(region);
}

}  // namespace

CUipcMemHandle handle_for(const ProgramBlock& plain) {
  serve_shares();
  return std::bit_cast<CUipcMemHandle>(
      SharedBlock{.exporter = own_share_number(),
                  .start = plain.start(),
                  .id = plain.id,
                  .bytes = plain.bytes.size(),
                  .offset_in_region = plain.start() - device_pointer(plain.region.data()),
                  .region_bytes = plain.region.size()});
}

bool is_vramps_handle(const CUipcMemHandle& handle) {
  return std::bit_cast<SharedBlock>(handle).magic == kHandleMagic;
}

std::variant<ProgramBlock, CUresult> map_shared_block(const CUipcMemHandle& handle, Device& gpu) {
  const auto shared = std::bit_cast<SharedBlock>(handle);
  if (shared.exporter == own_share_number()) return CUDA_ERROR_INVALID_CONTEXT;
  if (shared.bytes == 0 || shared.bytes > shared.region_bytes ||
      shared.offset_in_region > shared.region_bytes - shared.bytes)
    return CUDA_ERROR_INVALID_VALUE;
  const GatePass pass;
  ShareSource exporter(shared.exporter);
  if (!exporter) return CUDA_ERROR_INVALID_HANDLE;
  const auto region = gpu.backend().reserve(shared.region_bytes);
  std::size_t mapped = 0;
  try {
    map_pieces(shared, exporter, gpu, region, mapped);
  } catch (const Error& error) {
    unmap_region(gpu.backend(), region, mapped);
    log(text("cannot open a legacy IPC handle: {}", error.what()));
    return error.code() == Errc::not_found ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_MAP_FAILED;
  }
  return ProgramBlock{ProgramBlock::Kind::imported, &gpu,
                      region.subspan(shared.offset_in_region, shared.bytes), region};
}

void unmap_shared_block(Device& gpu, std::span<std::byte> region) noexcept {
  unmap_region(gpu.backend(), region, region.size());
}

}  // namespace vramp::detail
