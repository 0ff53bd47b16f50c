#include "protocol/budget.hpp"

#include <nlohmann/json.hpp>

#include "base/settings.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "device/discovery.hpp"
#include "suspend/locks.hpp"
#include "transfer/source_file.hpp"

namespace vramp::cli {
namespace {

void change_budget(detail::Budget& budget, const BudgetArguments& arguments) {
  if (arguments.gpu) {
    // One that has been taken out can still be named by its UUID.
    const std::string uuid = budget.gpus.contains(arguments.device)
                                 ? arguments.device
                                 : Device::open(arguments.device).uuid();
    if (uuid == "host")
      throw Error(Errc::invalid_argument, uuid, "SIZE is for a GPU",
                  "--host SIZE limits the host memory of suspended processes. Bundles on the host "
                  "have no budget.");
    budget.gpus.erase(uuid);
    if (const auto& bytes = *arguments.gpu) budget.gpus[uuid] = static_cast<std::int64_t>(*bytes);
  }
  if (arguments.host) budget.host = *arguments.host;
  if (arguments.spill)
    budget.spill = *arguments.spill == "none" ? "" : detail::existing_folder(*arguments.spill);
}

}  // namespace

void budget(const BudgetArguments& arguments, Format format) {
  using namespace detail;
  const auto directory = KeeperDirectory::create(keeper_directory_setting());
  FileLocks locks(directory);
  locks.take_names();
  Budget budget = Budget::read(directory);
  if (arguments.gpu || arguments.host || arguments.spill) {
    change_budget(budget, arguments);
    budget.write(directory);
  }
  const std::string spill = budget.spill_folder();
  Json gpus = Json::array();
  Table table("ll");
  const auto shown = [](std::int64_t bytes) {
    return human_bytes(static_cast<std::uint64_t>(bytes));
  };
  for (const auto& [uuid, bytes] : budget.gpus) {
    gpus.push_back({{"device", local_device_name(uuid)}, {"device_uuid", uuid}, {"bytes", bytes}});
    table.add({local_device_name(uuid), shown(bytes)});
  }
  if (format == Format::json) {
    print_json({{"devices", gpus},
                {"host_bytes", budget.host ? Json(*budget.host) : Json()},
                {"spill", spill.empty() ? Json() : Json(spill)}});
    return;
  }
  if (budget.gpus.empty()) table.add({"GPUs", "no limit"});
  table.add({"host", budget.host ? shown(*budget.host) + " for suspended processes" : "no limit"});
  table.add({"spill", spill.empty() ? "no folder is on a disk; name one with --spill" : spill});
  table.print();
}

}  // namespace vramp::cli
