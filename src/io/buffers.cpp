#include "io/buffers.hpp"

#include <map>

#include "base/mutex.hpp"
#include "base/text.hpp"
#include "device/locate.hpp"
#include "io/open_file.hpp"
#include "vramp/error.hpp"

namespace vramp {
namespace detail {
namespace {

struct Registered {
  std::size_t bytes = 0;
  Device* gpu = nullptr;
  Engine engine = Engine::vramp;
};

struct BufferRegistry {
  SharedMutex mutex;
  std::map<const void*, Registered> by_start GUARDED_BY(mutex);
};

Error about_buffer(OpError code, const void* buffer) {
  const std::string subject = text("{}", buffer);
  return {code, subject,
          text("cannot use the buffer at {}: {}", subject, make_error_code(code).message())};
}

}  // namespace

BufferExtent BufferExtent::of_allocation(const void* base) {
  if (base == nullptr)
    throw Error(OpError::invalid_value, "buffer", "the buffer is a null pointer");
  auto* const start = static_cast<std::byte*>(const_cast<void*>(base));
  const auto [gpu, allocation] = locate(base);
  if (gpu == nullptr) return {nullptr, start, PTRDIFF_MAX};
  return {gpu, start, allocation.size() - static_cast<std::size_t>(start - allocation.data()),
          OpError::cuda_pointer_range_error};
}

BufferExtent BufferExtent::of(const void* base) {
  BufferExtent extent = of_allocation(base);
  auto& registry = process_local<BufferRegistry>();
  const ReaderLock lock(registry.mutex);
  if (const auto found = registry.by_start.find(base);
      found != registry.by_start.end() && found->second.bytes <= extent.most) {
    extent.most = found->second.bytes;
    extent.beyond = OpError::invalid_mapping_range;
  }
  return extent;
}

std::span<std::byte> BufferExtent::slice(std::size_t offset, std::size_t bytes) const {
  if (offset <= most && bytes <= most - offset) return {base + offset, bytes};
  const std::string subject = text("{}", static_cast<const void*>(base));
  throw Error(beyond, subject,
              text("the buffer at {} has {} bytes, so {} at offset {} do not fit", subject, most,
                   bytes, offset));
}

}  // namespace detail

void register_buffer(const void* buffer, std::size_t bytes, Engine engine) {
  using namespace detail;
  const BufferExtent extent = BufferExtent::of_allocation(buffer);
  if (extent.slice(0, bytes).empty())
    throw Error(OpError::invalid_value, "buffer", "the buffer is empty");
  const Registered entry{bytes, extent.gpu, chosen_engine(engine)};
  auto& registry = process_local<BufferRegistry>();
  WriterLock lock(registry.mutex);
  if (!registry.by_start.emplace(buffer, entry).second)
    throw about_buffer(OpError::memory_already_registered, buffer);
  lock.unlock();
  try {
    if (entry.engine == Engine::gds) register_with_gds(entry.gpu, buffer, bytes);
  } catch (...) {
    lock.lock();
    registry.by_start.erase(buffer);
    throw;
  }
}

void deregister_buffer(const void* buffer) {
  using namespace detail;
  auto& registry = process_local<BufferRegistry>();
  WriterLock lock(registry.mutex);
  const auto entry = registry.by_start.extract(buffer);
  lock.unlock();
  if (entry.empty()) throw about_buffer(OpError::memory_not_registered, buffer);
  if (entry.mapped().engine == Engine::gds) deregister_with_gds(entry.mapped().gpu, buffer);
}

}  // namespace vramp
