#include <nlohmann/json.hpp>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/listing.hpp"
#include "cli/occupancy.hpp"
#include "cli/terminal.hpp"
#include "device/discovery.hpp"
#include "vramp/error.hpp"

namespace vramp::cli {
namespace {

std::string size_text(std::int64_t bytes) {
  return detail::human_bytes(static_cast<std::uint64_t>(bytes));
}

std::string bar_for(std::int64_t bytes, std::int64_t whole) {
  constexpr std::int64_t kWidth = 30;
  const std::int64_t filled = std::min(kWidth, ((bytes * kWidth) + whole - 1) / whole);
  return '[' + std::string(static_cast<std::size_t>(filled), '#') +
         std::string(static_cast<std::size_t>(kWidth - filled), ' ') + ']';
}

/// A full bar stands for `whole` bytes.
void print_holders(std::span<const Occupancy::Holder> holders, std::int64_t whole) {
  Table table("lrllrl");
  for (const Occupancy::Holder& holder : holders) {
    table.add({"  " + bar_for(holder.bytes, std::max<std::int64_t>(whole, 1)),
               size_text(holder.bytes), holder.kind, holder.state,
               holder.pid != 0 ? std::to_string(holder.pid) : "", holder.name});
  }
  table.print();
}

void print_place(const Occupancy::Place& place) {
  const bool is_gpu = place.uuid != "host" && place.uuid != "disk";
  const std::string name = detail::printable(detail::local_device_name(place.uuid));
  std::string heading = detail::text(
      "{}: {} {}", name, is_gpu ? "vramp has" : "copies of GPU memory take", size_text(place.used));
  if (place.budget) heading += " of a budget of " + size_text(*place.budget);
  if (place.total > 0)
    heading += detail::text("; {} of {} is free", size_text(place.free), size_text(place.total));
  print(heading + '\n');
  std::vector<Occupancy::Holder> budgeted;
  std::vector<Occupancy::Holder> others;
  std::ranges::partition_copy(place.holders, std::back_inserter(budgeted),
                              std::back_inserter(others), &Occupancy::Holder::is_budgeted);
  print_holders(budgeted, std::max(place.budget.value_or(place.total), place.used));
  if (others.empty()) return;
  print(name + ": bundles, shared objects and pinned pages, which no budget limits\n");
  print_holders(others, place.total);
}

void print_parked(std::span<const detail::TenantView> processes) {
  if (processes.empty()) return;
  print("memory that processes have moved off the GPU\n");
  Table table("rrrrrl");
  table.add({"  HOST", "DISK", "FILES", "ZEROS", "PID", "NAME"});
  for (const detail::TenantView& one : processes) {
    table.add({"  " + size_text(one.host_bytes), size_text(one.disk_bytes),
               detail::human_bytes(one.savings.file_bytes),
               detail::human_bytes(one.savings.zero_bytes),
               one.pid != 0 ? std::to_string(one.pid) : "", one.name});
  }
  table.print();
  for (const detail::TenantView& one : processes) print_why_copied(one.pid, one.savings);
}

Json parked_json(std::span<const detail::TenantView> processes) {
  Json all = Json::array();
  for (const detail::TenantView& one : processes) {
    all.push_back({{"name", one.name},
                   {"pid", one.pid != 0 ? Json(one.pid) : Json()},
                   {"host_bytes", one.host_bytes},
                   {"disk_bytes", one.disk_bytes}});
    all.back().update(savings_json(one.savings));
  }
  return all;
}

Json waiting_json(std::span<const detail::TenantView> processes, const std::string& uuid) {
  Json all = Json::array();
  for (const detail::TenantView& one : processes) {
    if (!one.held.contains(uuid)) continue;
    all.push_back({{"name", one.name},
                   {"pid", one.pid != 0 ? Json(one.pid) : Json()},
                   {"waits_for", one.waits_for != 0 ? Json(one.waits_for) : Json()},
                   {"why", one.why_waiting}});
  }
  return all;
}

Json places_json(const Occupancy& occupancy) {
  Json places = Json::array();
  for (const Occupancy::Place& place : occupancy.places) {
    Json budget;
    if (place.budget) budget = *place.budget;
    Json holders = Json::array();
    for (const Occupancy::Holder& holder : place.holders) {
      holders.push_back({{"kind", holder.kind},
                         {"name", holder.name},
                         {"pid", holder.pid != 0 ? Json(holder.pid) : Json()},
                         {"state", holder.state},
                         {"bytes", holder.bytes},
                         {"budgeted", holder.is_budgeted}});
    }
    places.push_back({{"device", detail::local_device_name(place.uuid)},
                      {"total_bytes", place.total},
                      {"free_bytes", place.free},
                      {"used_bytes", place.used},
                      {"budget_bytes", budget},
                      {"holders", holders}});
    if (place.uuid == "host") places.back()["parked"] = parked_json(occupancy.off_the_gpu);
    places.back()["waiting"] = waiting_json(occupancy.waiting, place.uuid);
  }
  return places;
}

}  // namespace

void top(Format format) {
  const Deadline deadline = until_interrupted();
  if (format == Format::json) {
    const Occupancy occupancy = Occupancy::read(deadline);
    print_json(places_json(occupancy));
    if (!occupancy.budget_trouble.empty()) complain(occupancy.budget_trouble);
    return;
  }
  const bool is_live = isatty(STDOUT_FILENO) == 1;
  try {
    for (;;) {
      const Occupancy occupancy = Occupancy::read(deadline);
      if (is_live) print("\x1b[H\x1b[J");
      for (const Occupancy::Place& place : occupancy.places) print_place(place);
      print_parked(occupancy.off_the_gpu);
      for (const detail::TenantView& one : occupancy.waiting) {
        print(detail::text("{} ({}) waits {}\n", detail::quote(one.name), one.pid,
                           detail::printable(one.why_waiting)));
      }
      if (!occupancy.budget_trouble.empty()) complain(occupancy.budget_trouble);
      if (!is_live) return;
      for (int tick = 0; tick < 10;
           ++tick, std::this_thread::sleep_for(std::chrono::milliseconds(50)))
        deadline.check("the next view");
    }
  } catch (const Error& error) {
    if (error.code() != Errc::interrupted) throw;
  }
}

}  // namespace vramp::cli
