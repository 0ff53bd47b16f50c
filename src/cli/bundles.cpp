#include <nlohmann/json.hpp>
#include <unistd.h>

#include "base/descriptor.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "bench/tools.hpp"
#include "cli/commands.hpp"
#include "cli/listing.hpp"
#include "cli/terminal.hpp"
#include "model/description.hpp"
#include "model/hub_cache.hpp"
#include "model/resident_model.hpp"
#include "protocol/client.hpp"
#include "vramp/error.hpp"
#include "vramp/resident.hpp"

namespace vramp::cli {

using detail::count_of, detail::human_bytes, detail::printable, detail::text;

namespace {

void report_bundle(const BundleInfo& bundle, Format format) {
  if (format == Format::json) {
    print_json(bundle_json(bundle));
  } else {
    print(text("{}: {} ({} {} {})\n", printable(bundle.name), bundle.parked ? "parked" : "resident",
               human_bytes(bundle.bytes), bundle.parked ? "off" : "on", bundle.device));
  }
}

void print_dropped_bundle(const BundleInfo& bundle) {
  print(text("{}: dropped ({} on {}){}\n", printable(bundle.name), human_bytes(bundle.bytes),
             bundle.device,
             bundle.users > 0 ? text("; the memory stays while it is attached ({})",
                                     count_of(bundle.users, "user"))
                              : ""));
}

}  // namespace

void load(const LoadArguments& arguments, Format format) {
  LoadResult result;
  const double seconds = detail::seconds_for([&] {
    ProgressBar bar;
    const LoadOptions options{
        .deadline = until_interrupted(),
        .progress = [&](std::uint64_t done, std::uint64_t total) { bar.show(done, total); }};
    result =
        detail::load_as(detail::resolve_hub_id(arguments.path, arguments.revision),
                        arguments.reading, arguments.name, Device::open(arguments.device), options,
                        arguments.remember ? detail::Remember::yes : detail::Remember::if_it_was);
  });
  const BundleInfo& bundle = result.bundle;
  const double rate = result.reused ? 0 : static_cast<double>(bundle.bytes) / seconds;
  if (format == Format::json) {
    Json report = bundle_json(bundle);
    report.update({{"reused", result.reused}, {"seconds", seconds}, {"bytes_per_second", rate}});
    print_json(report);
    return;
  }
  print(text("{}: {}, {}, {}{}\n", printable(bundle.name), count_of(bundle.tensors, "tensor"),
             human_bytes(bundle.bytes),
             result.reused ? text("already on {} and unchanged", bundle.device)
                           : text("loaded onto {} in {} ({})", bundle.device,
                                  human_seconds(seconds), human_rate(rate)),
             bundle.generation > 1 ? text("; generation {} of that name", bundle.generation) : ""));
}

void drop(const std::string& name, Format format) {
  const detail::BundleRecord held = detail::request_drop(name, {});
  const BundleInfo bundle = describe(held);
  if (format == Format::json) {
    print_json(held.storage.traits.kind == detail::Kind::bundle ? bundle_json(bundle)
                                                                : object_json(held));
    return;
  }
  print_dropped_bundle(bundle);
}

void drop_all(Format format) {
  Json dropped = Json::array();
  for (const BundleInfo& listed : list_bundles()) {
    try {
      const BundleInfo bundle = vramp::drop(listed.name);
      dropped.push_back(bundle_json(bundle));
      if (format == Format::text) print_dropped_bundle(bundle);
    } catch (const Error& error) {
      if (error.code() != Errc::not_found) throw;  // Another command has dropped it meanwhile.
    }
  }
  if (format == Format::json) print_json(dropped);
}

void park(const std::string& name, Format format) {
  report_bundle(vramp::park(name, until_interrupted()), format);
}
void wake(const std::string& name, Format format) {
  report_bundle(vramp::wake(name, until_interrupted()), format);
}

void cat(const std::string& name, const std::string& tensor_name) {
  const Tensor tensor = attach(name).at(tensor_name);
  if (isatty(STDOUT_FILENO) == 1) {
    throw Error(Errc::invalid_argument, tensor_name, "raw bytes are not written to a terminal",
                "Redirect them to a file, or pipe them to a program such as `xxd`.");
  }
  std::vector<std::byte> buffer(std::min(tensor.bytes(), 32 * detail::kMiB));
  for (std::size_t at = 0; at < tensor.bytes(); at += buffer.size()) {
    const auto block = std::span(buffer).first(std::min(buffer.size(), tensor.bytes() - at));
    tensor.copy_to_host(block, at);
    detail::write_all(STDOUT_FILENO, block, "standard output");
  }
}

}  // namespace vramp::cli
