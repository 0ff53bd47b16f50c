#include "device/cuda/shared_blocks.hpp"

#include <poll.h>

#include <array>
#include <bit>
#include <cstring>

#include "base/log.hpp"
#include "base/mutex.hpp"
#include "base/random.hpp"
#include "base/socket.hpp"
#include "base/text.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

constexpr auto kHandleMagic = std::to_array("vramp-ipc-1\0\0\0\0");
constexpr std::chrono::seconds kPatienceWithPeer(30);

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

/// The reply is the same bytes, with the piece's descriptor if the block is still allocated.
struct PieceRequest {
  std::uint64_t start = 0;
  std::uint64_t id = 0;
  std::uint64_t offset_in_region = 0;
};

struct Exporter {
  Mutex mutex;
  std::atomic<std::uint64_t> number{0};
  Descriptor listener GUARDED_BY(mutex);
};

std::filesystem::path exporter_address(std::uint64_t number) {
  return '\0' + text("vramp-ipc-{:016x}", number);
}

/// Empty if the block has been freed.
Descriptor export_piece(const PieceRequest& request) {
  const auto live_block = [&] {
    auto block = program_block_around(request.start);
    return block && block->id == request.id ? block : std::nullopt;
  };
  const auto block = live_block();
  if (!block || block->kind != ProgramBlock::Kind::plain ||
      request.offset_in_region >= block->region.size())
    return {};
  const GatePass pass;
  Descriptor piece =
      export_mapped_piece(block->gpu->backend(), &block->region[request.offset_in_region]);
  return live_block() ? std::move(piece) : Descriptor();  // Or it could be another block's memory.
}

Packet await_packet(const Descriptor& socket, std::string_view sender) {
  wait_for(socket.get(), POLLIN, Deadline::after(kPatienceWithPeer), sender);
  Packet packet;
  return receive_packet(socket, packet) == SocketStatus::done ? std::move(packet) : Packet();
}

void serve_importer(const Descriptor& socket) {
  for (PieceRequest request;;) {
    const Packet packet = await_packet(socket, "an importer");
    if (packet.bytes.size() != sizeof request) return;
    std::memcpy(&request, packet.bytes.data(), sizeof request);
    const Descriptor piece = export_piece(request);
    send_packet(socket, packet.bytes, {&piece, piece ? 1U : 0U});
  }
}

void map_pieces(const SharedBlock& shared, const Descriptor& exporter, Backend& gpu,
                std::span<std::byte> region, std::size_t& mapped) {
  while (mapped < region.size()) {
    const auto request = std::bit_cast<std::array<char, sizeof(PieceRequest)>>(
        PieceRequest{shared.start, shared.id, mapped});
    send_packet(exporter, {request.data(), request.size()}, {});
    const Packet reply = await_packet(exporter, "the exporter");
    if (reply.descriptors.size() != 1)
      throw Error(Errc::not_found, "handle", "the exporter no longer has that memory");
    const auto piece = region.subspan(mapped, std::min(kProgramPieceBytes, region.size() - mapped));
    gpu.import_memory(reply.descriptors[0].get(), piece.size())->map_at(piece);
    mapped += piece.size();
  }
  gpu.set_access(region, Access::read_write);
}

void unmap_region(Backend& gpu, std::span<std::byte> region, std::size_t mapped) noexcept {
  if (mapped > 0) gpu.unmap(region.first(mapped));
  gpu.unreserve(region);
}

}  // namespace

CUipcMemHandle handle_for(const ProgramBlock& plain) {
  auto& exporter = process_local<Exporter>();
  if (const MutexLock lock(exporter.mutex); exporter.number == 0) {
    const std::uint64_t number = unpredictable_number() | 1U;
    exporter.listener = listen_at(exporter_address(number));
    serve_own_user(exporter.listener, "vramp-exporter", serve_importer);
    exporter.number = number;
  }
  return std::bit_cast<CUipcMemHandle>(
      SharedBlock{.exporter = exporter.number,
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
  if (shared.exporter == process_local<Exporter>().number) return CUDA_ERROR_INVALID_CONTEXT;
  if (shared.bytes == 0 || shared.bytes > shared.region_bytes ||
      shared.offset_in_region > shared.region_bytes - shared.bytes)
    return CUDA_ERROR_INVALID_VALUE;
  const Descriptor exporter = connect_to(exporter_address(shared.exporter));
  if (!exporter) return CUDA_ERROR_INVALID_HANDLE;
  const auto region = gpu.backend().reserve(shared.region_bytes);
  std::size_t mapped = 0;
  try {
    map_pieces(shared, exporter, gpu.backend(), region, mapped);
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
