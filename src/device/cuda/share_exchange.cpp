#include "device/cuda/share_exchange.hpp"

#include <poll.h>

#include <cstring>

#include "base/record.hpp"
#include "base/socket.hpp"
#include "base/text.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/program_blocks.hpp"
#include "device/cuda/program_events.hpp"
#include "device/discovery.hpp"
#include "device/mappings.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

constexpr std::chrono::seconds kPatienceWithPeer(30);

/// One connection joins shares, fetches their memory, or asks for the table of events.
struct ShareRequest {
  static constexpr RecordKind kKind = RecordKind::share_request;

  ShareKey key{};
  PieceName piece{};  ///< It takes the place of a key that is empty.
  bool joins = true;
  bool wants_events = false;  ///< In place of any memory.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.key), field(2, self.piece), field(3, self.joins),
                      field(4, self.wants_events));
  }
};

/// It comes with a descriptor of the memory, and for a newcomer one of the table. It comes with
/// none if there is no such memory.
struct ShareReply {
  static constexpr RecordKind kKind = RecordKind::share_reply;

  ShareKey key{};
  std::uint64_t generation = 0;
  std::uint64_t table = 0;
  std::uint64_t bytes = 0;
  std::string properties{};  ///< The bytes of a CUmemAllocationProp.
  std::string home_uuid{};   ///< Each process may number the GPUs in its own way.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.key), field(2, self.generation), field(3, self.table),
                      field(4, self.bytes), field(5, self.properties), field(6, self.home_uuid));
  }
};

struct ShareServer {
  Mutex mutex;
  Descriptor listener GUARDED_BY(mutex);
  Mutex first_export_mutex;  // So that a piece gets one share.
};

std::filesystem::path share_server_address(std::uint64_t number) {
  return '\0' + text("vramp-ipc-{:016x}", number);
}

/// Null if the block has been freed. From now on a suspension treats the piece as shared.
std::shared_ptr<Share> share_of_piece(const PieceName& name) {
  const auto live_block = [&] {
    auto block = program_block_around(name.block_start);
    return block && block->id == name.block_id ? block : std::nullopt;
  };
  const auto block = live_block();
  if (!block || block->kind != ProgramBlock::Kind::plain ||
      name.offset_in_region >= block->region.size() ||
      name.offset_in_region % kProgramPieceBytes != 0)
    return nullptr;
  std::byte* const start = &block->region[name.offset_in_region];
  const MutexLock lock(process_local<ShareServer>().first_export_mutex);
  std::shared_ptr<Share> share = share_mapped_at(start);
  if (share) return live_block() ? share : nullptr;
  Context& context = context_of(block->gpu->backend());
  Share::Memory memory{std::min(kProgramPieceBytes, block->region.size() - name.offset_in_region),
                       allocation_properties(block->gpu->backend())};
  Descriptor handed = descriptor_of_handed(start);
  context.call("export memory", &Driver::cuMemRetainAllocationHandle, &memory.handle, start);
  try {
    share = Share::create(*block->gpu, memory, std::move(handed));
  } catch (...) {
    context.release(&Driver::cuMemRelease, memory.handle);
    throw;
  }
  if (!live_block()) return nullptr;  // Or it could be another block's memory.
  register_share(start, share);
  return share;
}

/// The descriptors are added to `descriptors`.
ShareReply answer_share_request(const ShareRequest& request, std::vector<Descriptor>& descriptors) {
  if (request.wants_events) {
    if (Descriptor file = file_of_own_events()) descriptors.push_back(std::move(file));
    return {};
  }
  // One that fetches is waking, which keeps this process from being checkpointed meanwhile.
  if (!request.joins) exempt_this_thread();
  const GatePass pass;
  const auto share =
      request.key.exporter != 0 ? Share::find(request.key) : share_of_piece(request.piece);
  if (!share || share->generation() == 0) return {};
  ShareReply reply{
      share->key(),
      share->generation(),
      share->table().number(),
      share->size(),
      {reinterpret_cast<const char*>(&share->properties()), sizeof(CUmemAllocationProp)},
      share->home() != nullptr ? share->home()->uuid() : ""};
  Descriptor memory = share->export_descriptor();
  if (!memory) return {};
  descriptors.push_back(std::move(memory));
  if (request.joins) descriptors.push_back(share->table().open_for_newcomer());
  if (request.joins) share->note_import();
  return reply;
}

Packet await_packet(const Descriptor& socket, std::string_view sender) {
  wait_for(socket.get(), POLLIN, Deadline::after(kPatienceWithPeer), sender);
  Packet packet;
  return receive_packet(socket, packet) == SocketStatus::done ? std::move(packet) : Packet();
}

void serve_sharer(const Descriptor& socket) {
  while (const auto request = decode_record<ShareRequest>(await_packet(socket, "a peer").bytes)) {
    std::vector<Descriptor> descriptors;
    const ShareReply reply = answer_share_request(*request, descriptors);
    send_packet(socket, encode_record(reply), descriptors);
  }
}

std::pair<ShareReply, std::vector<Descriptor>> ask_for_share(const Descriptor& socket,
                                                             const ShareRequest& request) {
  if (!socket) return {};
  send_packet(socket, encode_record(request), {});
  Packet packet = await_packet(socket, "the process that has the memory");
  if (packet.lost_descriptors) {
    throw Error(std::make_error_code(std::errc::too_many_files_open), "descriptors",
                "the process has no file descriptor left for shared memory");
  }
  return {decode_record<ShareReply>(packet.bytes).value_or(ShareReply()),
          std::move(packet.descriptors)};
}

std::shared_ptr<Share> join_by(const Descriptor& socket, const ShareRequest& request, Device& gpu) {
  auto [reply, descriptors] = ask_for_share(socket, request);
  if (descriptors.size() != 2 || reply.properties.size() != sizeof(CUmemAllocationProp))
    return nullptr;
  Share::Memory memory{.bytes = reply.bytes, .generation = reply.generation};
  std::memcpy(&memory.properties, reply.properties.data(), sizeof memory.properties);
  // If this process cannot see that GPU and outlives the others, the memory comes back on its own.
  if (!reply.home_uuid.empty()) memory.properties.location.id = gpu.ordinal();
  for (const Device* one : survey_gpus().gpus) {
    if (one->uuid() == reply.home_uuid) memory.properties.location.id = one->ordinal();
  }
  auto table = ShareTable::join(reply.table, std::move(descriptors[1]));
  memory.handle = import_as_handle(context_of(gpu.backend()), descriptors[0].get());
  return Share::join(reply.key, std::move(table), gpu, memory);
}

}  // namespace

void serve_shares() {
  auto& server = process_local<ShareServer>();
  const MutexLock lock(server.mutex);
  if (server.listener) return;
  server.listener = listen_at(share_server_address(own_share_number()));
  try {
    serve_own_user(server.listener, "vramp-exporter", serve_sharer);
  } catch (...) {
    server.listener = {};
    throw;
  }
}

ShareSource::ShareSource(std::uint64_t number)
    : socket_(connect_to(share_server_address(number))) {}

std::shared_ptr<Share> ShareSource::join(ShareKey key, Device& gpu) {
  return join_by(socket_, {.key = key}, gpu);
}

std::shared_ptr<Share> ShareSource::join(const PieceName& piece, Device& gpu) {
  return join_by(socket_, {.piece = piece}, gpu);
}

ShareSource::Fetched ShareSource::fetch(ShareKey key) {
  auto [reply, descriptors] = ask_for_share(socket_, {.key = key, .joins = false});
  return {descriptors.empty() ? Descriptor() : std::move(descriptors.front()), reply.generation};
}

Descriptor ShareSource::fetch_events() {
  auto descriptors = ask_for_share(socket_, {.wants_events = true}).second;
  return descriptors.empty() ? Descriptor() : std::move(descriptors.front());
}

}  // namespace vramp::detail
