#include "agent/imaging.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <set>

#include "agent/suspender.hpp"
#include "agent/tenant.hpp"
#include "base/failure.hpp"
#include "base/random.hpp"
#include "base/record.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "device/discovery.hpp"
#include "model/bundle_lease.hpp"
#include "program/program.hpp"
#include "snapshot/origins.hpp"

namespace vramp::detail {
namespace {

void require_checkpointed() {
  if (Suspender::of_this_process().summary().state.stage == Stage::checkpointed) return;
  throw Error(Errc::refused, std::to_string(getpid()),
              text("process {} is not suspended", getpid()));
}

std::string new_name_in(const std::string& folder, std::string_view prefix) {
  return text("{}/{}{:016x}", folder, prefix, unpredictable_number());
}

void write_plan(const std::string& folder, WakePlan plan) {
  for (std::string& source : plan.sources) {
    const std::filesystem::path path = source;
    if (path.parent_path() == folder) source = path.filename();  // The image may be moved.
  }
  const std::string name = new_name_in(folder, kWakePlanPrefix);
  write_all(Descriptor::open(name, O_WRONLY | O_CREAT | O_EXCL).get(),
            bytes_of(encode_record(plan)), name);
}

void link_from(const std::string& folder, std::string_view prefix, const std::string& file) {
  const std::string link = new_name_in(folder, prefix);
  if (symlink(file.c_str(), link.c_str()) != 0) throw system_error(errno, "make the link", link);
}

}  // namespace

void detach_for_image(const AgentRequest& request) {
  require_checkpointed();
  std::set<std::string> models;
  for (const Mapping& mapping : parkable_mappings()) {
    for (const Origin& origin : origins_within(mapping.addresses)) models.insert(origin.path);
  }
  for (const std::string& model : models) link_from(request.folder, kModelLinkPrefix, model);
  for (const auto& file : BundleLease::detach_all())
    link_from(request.folder, kBundleLinkPrefix, file);
  failure_of([&] {  // A restore can do without them.
    for (WakePlan& plan : Suspender::of_this_process().plan_wakes())
      write_plan(request.folder, std::move(plan));
  });
}

void adopt_from_image(const AgentRequest& request) {
  require_checkpointed();
  for (Device* gpu : survey_gpus().gpus)
    gpu->backend().take_uuid(after_moves(gpu->uuid(), request.moves));
  Suspender::of_this_process().restore_by(request.moves);
  BundleLease::trust_files_as_they_are();
  if (Tenant* const tenant = Tenant::of_this_process()) tenant->adopt(request.name);
}

}  // namespace vramp::detail
