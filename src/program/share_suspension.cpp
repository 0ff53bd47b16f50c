#include "program/share_suspension.hpp"

#include <algorithm>

#include "base/failure.hpp"
#include "device/account.hpp"
#include "device/cuda/share_exchange.hpp"
#include "device/waiting.hpp"
#include "program/share_copies.hpp"
#include "program/share_tags.hpp"
#include "program/share_views.hpp"
#include "snapshot/parked_bytes.hpp"

namespace vramp::detail {
namespace {

using Shares = std::vector<std::shared_ptr<Share>>;

ShareTable::Row row_of(const Share& share) { return share.table().row(share.row_index()); }

/// Whether the process has the memory that the other members have, or will have.
bool is_current(const Share& share) {
  return share.generation() != 0 && share.generation() == row_of(share).generation;
}

bool needs_saving(const Share& share) {
  return is_current(share) && !share.table().is_saved(row_of(share));
}

void let_go_of(Share& share, const ShareViews& views) {
  if (share.handle() == 0) return;
  views.unmap(share);
  share.release_memory();
  views.map_saved_bytes(share);
}

/// The shares are those of one table, in which this process is alone.
void detach_from_table(const Shares& shares, const ShareViews& views, ShareCopier& copier) {
  std::uint64_t unsaved_bytes = 0;
  for (const auto& share : shares) unsaved_bytes += needs_saving(*share) ? share->size() : 0;
  require_host_memory(unsaved_bytes, "Shared memory is always saved in host memory.");
  for (const auto& share : shares) {
    const ShareTable& table = share->table();
    ShareTable::Row row = row_of(*share);
    if (needs_saving(*share)) {
      row.saved_at = table.append(share->size());
      copier.copy(Direction::download, *share, row.saved_at);
      row.saved_in_epoch = table.epoch();
    }
    // A member that keeps its memory meanwhile, as a partly parked one does, will replace it.
    if (table.is_saved(row)) row.generation = 0;
    table.set_row(share->row_index(), row);
    let_go_of(*share, views);
    share->try_to_own();
  }
}

class Reattacher {
 public:
  /// False if its owner has not made the memory yet.
  bool attach(Share& share) {
    if (is_current(share)) return true;
    if (!share.try_to_own()) return take_from_owner(share);
    serve_shares();
    make_again(share);
    share.publish();
    return true;
  }

 private:
  void make_again(Share& share) {
    const ShareTable::Row row = row_of(share);
    if (!share.table().is_saved(row)) {
      // Another member has run and then died, so what this process has is all that is left.
      if (share.handle() != 0) return;
      throw Error(Errc::refused, "shared memory",
                  "the only process that had some shared memory has ended");
    }
    let_go_of(share, views_);
    const bool takes_room = share.home() != nullptr && account() != nullptr;
    if (takes_room) account()->take_for_wake(*share.home(), share.size());
    const auto failure = failure_of([&] {
      share.make_memory();
      copier_.copy(Direction::upload, share, row.saved_at);
    });
    if (takes_room) account()->finish_allocation();
    map_unless(failure, share);
  }

  bool take_from_owner(Share& share) {
    const ShareTable::Row row = row_of(share);
    if (row.generation == 0) return false;
    const auto [memory, generation] =
        sources_.try_emplace(row.maker, row.maker).first->second.fetch(share.key());
    if (!memory || generation != row.generation) {
      sources_.erase(row.maker);
      return false;
    }
    let_go_of(share, views_);
    share.import_memory(memory, generation);
    map_unless(nullptr, share);
    return true;
  }

  /// A share never has memory that is not mapped where it should be.
  void map_unless(std::exception_ptr failure, Share& share) {
    if (!failure) failure = failure_of([&] { views_.map(share); });
    if (!failure) return;
    share.release_memory();
    views_.map_saved_bytes(share);
    std::rethrow_exception(failure);
  }

  ShareViews views_;
  ShareCopier copier_;
  std::map<std::uint64_t, ShareSource> sources_;
};

}  // namespace

std::vector<std::uint64_t> share_ties() {
  std::vector<std::uint64_t> numbers;
  for (const auto& table : ShareTable::all_joined()) numbers.push_back(table->number());
  return numbers;
}

void note_parked_to_sharers() noexcept {
  failure_of([] {
    for (const auto& table : ShareTable::all_joined()) table->note_parked();
  });
}

void detach_shares(const Deadline& deadline) {
  // Each process begins with what it has exported, so they all copy at the same time.
  std::map<std::pair<bool, const ShareTable*>, Shares> by_table;
  for (auto& share : Share::all()) {
    if (share->handle() == 0) continue;
    const bool is_imported = share->key().exporter != own_share_number();
    by_table[{is_imported, &share->table()}].push_back(std::move(share));
  }
  const ShareViews views;
  ShareCopier copier;
  for (const auto& entry : by_table) {
    const ShareTable& table = *entry.first.second;
    poll_until([&] { return table.try_to_be_alone(); },
               "the processes that share memory with it to be suspended", deadline);
    const auto failure = failure_of([&] { detach_from_table(entry.second, views, copier); });
    table.note_parked();
    if (failure) std::rethrow_exception(failure);
  }
  if (!by_table.empty()) empty_tagged_descriptors();
}

void attach_shares(const Deadline& deadline) {
  const auto tables = ShareTable::all_joined();
  if (tables.empty()) return;
  for (const auto& table : tables) {
    poll_until([&] { return table->try_to_begin_waking(); },
               "a process that is saving shared memory", deadline);
    table->note_attached(false);
  }
  Reattacher reattacher;
  Shares missing = Share::all();
  poll_until(
      [&] {
        std::erase_if(missing, [&](const auto& share) { return reattacher.attach(*share); });
        return missing.empty();
      },
      "the processes that share memory with it to wake", deadline);
  for (const auto& table : tables) table->note_attached(true);
}

void await_sharers(const Deadline& deadline) {
  const auto tables = ShareTable::all_joined();
  for (;; attach_shares(deadline)) {
    poll_until([&] { return std::ranges::all_of(tables, &ShareTable::are_others_attached); },
               "the processes that share memory with it to wake", deadline);
    // If an owner has died meanwhile, the next one has made other memory.
    if (std::ranges::all_of(Share::all(), [](const auto& share) { return is_current(*share); }))
      break;
  }
  for (const auto& table : tables) table->finish_waking();
}

bool is_awaited_by_sharers() {
  return std::ranges::any_of(ShareTable::all_joined(), &ShareTable::is_another_waking);
}

void adopt_orphaned_shares() {
  Share::visit_all([](Share& share) {
    if (share.handle() == 0) share.try_to_own();
  });
}

}  // namespace vramp::detail
