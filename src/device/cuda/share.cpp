#include "device/cuda/share.hpp"

#include <utility>

#include "base/random.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/discovery.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

struct ShareRegistry {
  struct Entry {
    Share* share = nullptr;  // It lasts as long as the entry, which `holders` does not.
    std::weak_ptr<Share> holders;
  };

  std::multimap<ShareKey, Entry> by_key;
  std::weak_ptr<ShareTable> own_table;
  std::uint64_t next_serial = 0;

  [[nodiscard]] std::shared_ptr<Share> find(ShareKey key) const {
    for (auto [entry, end] = by_key.equal_range(key); entry != end; ++entry) {
      if (auto share = entry->second.holders.lock()) return share;
    }
    return nullptr;
  }

  std::shared_ptr<Share> add(std::shared_ptr<Share> share) {
    by_key.emplace(share->key(), Entry{share.get(), share});
    return share;
  }
};

template <class Use>
auto with_shares(Use use) {
  return process_local<Guarded<ShareRegistry>>().with(use);
}

struct ShareNumber {
  std::uint64_t value = (unpredictable_number() >> 2U) | 1U;
};

Device* home_of(const CUmemAllocationProp& properties) {
  if (properties.location.type != CU_MEM_LOCATION_TYPE_DEVICE) return nullptr;
  return survey_gpus().gpus.at(static_cast<std::size_t>(properties.location.id));
}

}  // namespace

std::uint64_t own_share_number() { return process_local<ShareNumber>().value; }

std::shared_ptr<Share> Share::create(Device& gpu, Memory memory, Descriptor handed) {
  std::shared_ptr<ShareTable> table;
  const ShareKey key{own_share_number(), with_shares([&](ShareRegistry& registry) {
                       table = registry.own_table.lock();
                       if (!table || registry.next_serial % ShareTable::kRows == 0)
                         registry.own_table = table = ShareTable::create();
                       return registry.next_serial++;
                     })};
  memory.generation = unpredictable_number() | 1U;
  const std::uint64_t index = key.serial % ShareTable::kRows;
  table->set_row(index, {memory.generation, key.exporter});
  const bool is_owned = table->try_to_own(index);
  auto share = std::make_shared<Share>(key, std::move(table), gpu, memory);
  share->is_owned_ = is_owned;
  {
    const MutexLock lock(share->mutex_);
    share->handed_ = std::move(handed);
  }
  return with_shares([&](ShareRegistry& registry) { return registry.add(share); });
}

std::shared_ptr<Share> Share::join(ShareKey key, std::shared_ptr<ShareTable> table, Device& gpu,
                                   Memory memory) {
  const auto fresh = std::make_shared<Share>(key, std::move(table), gpu, memory);
  return with_shares([&](ShareRegistry& registry) {
    auto known = registry.find(key);
    return known ? known : registry.add(fresh);
  });
}

std::shared_ptr<Share> Share::find(ShareKey key) {
  return with_shares([&](const ShareRegistry& registry) { return registry.find(key); });
}

std::vector<std::shared_ptr<Share>> Share::all() {
  return with_shares([](const ShareRegistry& registry) {
    std::vector<std::shared_ptr<Share>> found;
    found.reserve(registry.by_key.size());
    for (const auto& [key, entry] : registry.by_key) {
      if (auto share = entry.holders.lock()) found.push_back(std::move(share));
    }
    return found;
  });
}

void Share::visit_all(const std::function<void(Share&)>& visit) {
  with_shares([&](const ShareRegistry& registry) {
    for (const auto& [key, entry] : registry.by_key) visit(*entry.share);
  });
}

Share::Share(ShareKey key, std::shared_ptr<ShareTable> table, Device& gpu, const Memory& memory)
    : key_(key),
      table_(std::move(table)),
      gpu_(gpu),
      home_(home_of(memory.properties)),
      bytes_(memory.bytes),
      properties_(memory.properties),
      handle_(memory.handle),
      generation_(memory.generation) {}

Share::~Share() {
  with_shares([&](ShareRegistry& registry) {
    for (auto [entry, end] = registry.by_key.equal_range(key_); entry != end;)
      entry = entry->second.share == this ? registry.by_key.erase(entry) : std::next(entry);
  });
  release_memory();
  if (is_owned_) table_->disown(row_index());
}

bool Share::try_to_own() { return is_owned_ = is_owned_ || table_->try_to_own(row_index()); }

void Share::note_export() {
  const MutexLock lock(mutex_);
  table_->set_pin(row_index(), ShareTable::Pin::unseen_imports, ++unseen_imports_);
}

void Share::note_import() {
  const MutexLock lock(mutex_);
  if (unseen_imports_ > 0)
    table_->set_pin(row_index(), ShareTable::Pin::unseen_imports, --unseen_imports_);
}

Descriptor Share::export_descriptor() {
  const MutexLock lock(mutex_);
  if (handed_) return duplicate(handed_.get(), "GPU memory");
  return handle_ != 0 ? export_by_handle(context_of(gpu_.backend()), handle_) : Descriptor();
}

void Share::release_memory() noexcept {
  const MutexLock lock(mutex_);
  generation_ = 0;
  handed_ = {};
  if (handle_ != 0) context_of(gpu_.backend()).release(&Driver::cuMemRelease, handle_.exchange(0));
}

void Share::make_memory() {
  Context& context = context_of(gpu_.backend());
  CUmemGenericAllocationHandle handle = 0;
  const CUresult result = context.attempt(&Driver::cuMemCreate, &handle, bytes_, &properties_, 0U);
  if (result == CUDA_ERROR_OUT_OF_MEMORY && home_ == &gpu_)
    throw OutOfMemory(gpu_.name(), bytes_, gpu_.memory().free);
  context.check(result, "allocate memory");
  handle_ = handle;
}

void Share::publish() {
  ShareTable::Row row = table_->row(row_index());
  generation_ = row.generation = unpredictable_number() | 1U;
  row.maker = own_share_number();
  table_->set_row(row_index(), row);
}

void Share::import_memory(const Descriptor& memory, std::uint64_t generation) {
  handle_ = import_as_handle(context_of(gpu_.backend()), memory.get());
  generation_ = generation;
}

}  // namespace vramp::detail
