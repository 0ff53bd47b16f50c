#include "snapshot/chunk_copies.hpp"

#include <algorithm>
#include <utility>

#include "base/random.hpp"

namespace vramp::detail {

ChunkCopies::ChunkCopies(std::size_t chunk_bytes, std::filesystem::path folder)
    : chunk_bytes_(chunk_bytes), folder_(std::move(folder)), key_(unpredictable_number()) {}

std::vector<CopyRange> ChunkCopies::renew(std::span<std::byte* const> chunks,
                                          const std::optional<std::vector<Fingerprint>>& prints) {
  auto earlier = std::exchange(copied_, {});
  std::vector<std::byte*> changed;
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    const auto print = prints ? std::optional((*prints)[i]) : std::nullopt;
    if (print && print->any_bit == 0) continue;
    const auto found = earlier.find(chunks[i]);
    if (print && found != earlier.end() && found->second.print == print) {
      copied_.insert(earlier.extract(found));
    } else {
      copied_[chunks[i]].print = print;
      changed.push_back(chunks[i]);
    }
  }
  for (const auto& [address, outdated] : earlier) vacant_.push_back(outdated.offset);
  if (changed.size() > vacant_.size()) make_room(changed.size() - vacant_.size());

  std::sort(vacant_.begin(), vacant_.end(), std::greater());  // Neighbours stay neighbours.
  std::vector<CopyRange> downloads;
  for (std::byte* chunk : changed) {
    copied_[chunk].offset = vacant_.back();
    downloads.push_back({{chunk, chunk_bytes_}, vacant_.back()});
    vacant_.pop_back();
  }
  return downloads;
}

void ChunkCopies::make_room(std::size_t chunks) {
  const std::size_t bytes = chunks * chunk_bytes_;
  stores_[room_] =
      folder_.empty() ? ParkedBytes::in_memory(bytes) : ParkedBytes::in_folder(folder_, bytes);
  for (; chunks > 0; --chunks, room_ += chunk_bytes_) vacant_.push_back(room_);
}

void ChunkCopies::commit() {
  for (const auto& [start, store] : stores_) store->commit();
}

std::optional<CopyRange> ChunkCopies::copy_of(std::byte* chunk) const {
  const auto found = copied_.find(chunk);
  if (found == copied_.end()) return std::nullopt;
  return CopyRange{{chunk, chunk_bytes_}, found->second.offset};
}

void ChunkCopies::get(std::uint64_t offset, std::span<std::byte> target) {
  const auto& [start, store] = *std::prev(stores_.upper_bound(offset));
  store->get(offset - start, target);
}

void ChunkCopies::put(std::uint64_t offset, std::span<const std::byte> source) {
  const auto& [start, store] = *std::prev(stores_.upper_bound(offset));
  store->put(offset - start, source);
}

}  // namespace vramp::detail
