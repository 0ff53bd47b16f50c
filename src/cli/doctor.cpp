#include <nlohmann/json.hpp>

#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "doctor/checks.hpp"

namespace vramp::cli {

bool doctor(Format format) {
  bool healthy = true;
  Json checks = Json::array();
  Table table("lll");
  for (const detail::Finding& finding : detail::examine_machine()) {
    const std::string status(to_string(finding.status));
    healthy = healthy && finding.status != detail::Health::failed;
    checks.push_back({{"name", finding.name},
                      {"status", status},
                      {"detail", finding.detail},
                      {"fix", finding.fix}});
    table.add({status, finding.name, finding.detail});
    if (!finding.fix.empty()) table.add({"", "", finding.fix});
  }
  if (format == Format::json) {
    print_json({{"ok", healthy}, {"checks", std::move(checks)}});
  } else {
    table.print();
  }
  return healthy;
}

}  // namespace vramp::cli
