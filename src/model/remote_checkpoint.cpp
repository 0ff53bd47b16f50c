#include "model/remote_checkpoint.hpp"

#include <algorithm>
#include <future>

#include "base/text.hpp"
#include "format/index.hpp"
#include "format/json_events.hpp"
#include "model/weight_names.hpp"
#include "remote/url.hpp"

namespace vramp::detail {
namespace {

using RemoteFiles = std::vector<std::unique_ptr<RemoteFile>>;

/// Null if the server does not have it.
std::unique_ptr<RemoteFile> open_if_there(const std::string& url) {
  try {
    return std::make_unique<RemoteFile>(url);
  } catch (const Error& error) {
    if (error.code() != Errc::not_found || error.subject() != public_url(url)) throw;
    return nullptr;
  }
}

RemoteFiles open_all(const std::string& base, const std::vector<std::string>& names) {
  constexpr std::size_t kAtOnce = 32;
  RemoteFiles files;
  while (files.size() < names.size()) {
    std::vector<std::future<std::unique_ptr<RemoteFile>>> opening;
    for (std::size_t at = files.size(); at < names.size() && opening.size() < kAtOnce; ++at) {
      opening.push_back(std::async(std::launch::async, [url = url_beside(base, names[at])] {
        return std::make_unique<RemoteFile>(url);
      }));
    }
    for (auto& one : opening) files.push_back(one.get());
  }
  return files;
}

/// The first of them that the server has, or none. A bucket that may not be listed answers 403 for
/// a missing file, so that answer is an error only if no later name is found.
RemoteFiles open_first(const std::string& folder, const std::vector<std::string>& names) {
  std::exception_ptr denial;
  for (const std::string& name : names) {
    try {
      RemoteFiles found;
      if (found.emplace_back(open_if_there(url_beside(folder, name)))) return found;
    } catch (const Error& error) {
      if (error.code() != std::errc::permission_denied) throw;
      if (!denial) denial = std::current_exception();
    }
  }
  if (denial) std::rethrow_exception(denial);
  return {};
}

/// One file, one index, or several plain files. A web server has no listing, so there only
/// transformers' own names count.
RemoteFiles open_remote_folder(const std::string& folder, const std::string& variant) {
  const std::string infix = variant.empty() ? "" : '.' + variant;
  const bool has_listing = folder.starts_with("s3://");
  std::vector<std::string> names =
      has_listing ? list_s3_folder(folder) : std::vector<std::string>();
  std::vector<std::string> usual{text("model{}.safetensors", infix),
                                 text("model.safetensors.index{}.json", infix)};
  if (has_listing)
    std::erase_if(usual, [&](const auto& name) { return std::ranges::count(names, name) == 0; });
  if (RemoteFiles found = open_first(folder, usual); !found.empty()) return found;
  std::vector<std::string> indexes;
  std::vector<std::string> files;
  std::size_t shards = 0;
  for (const std::string& name : names) {
    const auto parsed = WeightName::parse(name);
    if (!parsed || parsed->variant != variant) continue;
    (parsed->is_index ? indexes : files).push_back(name);
    shards = std::max(shards, parsed->shards);
  }
  const std::string shown = public_url(folder);
  if (indexes.size() > 1)
    throw invalid_file(shown, "is ambiguous: it holds several indexes", "Name the one to load.");
  if (!indexes.empty()) return open_all(folder, indexes);
  if (!files.empty() && files.size() >= shards) return open_all(folder, files);
  throw Error(
      Errc::not_found, shown,
      files.empty()
          ? text("no safetensors files were found at {}", quote(shown))
          : text("{} is incomplete: it has {} of {} shards", quote(shown), files.size(), shards),
      "Name a *.safetensors file, a *.safetensors.index.json, or the folder that has them.");
}

template <class Wanted>
void add_remote_file(OpenCheckpoint& checkpoint, std::unique_ptr<RemoteFile> opened,
                     Wanted wanted) {
  const RemoteFile& file = *checkpoint.remote_files.emplace_back(std::move(opened));
  add_tensors_of_file(
      checkpoint.info, file.name(), file.size(), "",
      [&](std::uint64_t offset, std::size_t bytes) { return file.read_text(offset, bytes); },
      wanted);
}

void add_remote_index(OpenCheckpoint& checkpoint, const std::string& url, const RemoteFile& file) {
  if (file.size() > kIndexLimit) throw invalid_file(file.name(), "is too large for an index");
  ShardIndex index(file.read_text(0, file.size()), file.name());
  const std::vector<std::string> shards = index.shards();
  RemoteFiles opened = open_all(url, shards);
  for (std::size_t at = 0; at < shards.size(); ++at) {
    add_remote_file(checkpoint, std::move(opened[at]),
                    [&](const std::string& name) { return index.takes(shards[at], name); });
    index.require_complete(shards[at], checkpoint.remote_files.back()->name());
  }
}

}  // namespace

OpenCheckpoint open_remote_checkpoint(const std::string& url, const std::string& variant) {
  RemoteFiles files;
  std::string base = url;
  if (!last_part_of_url(url).empty() && url.starts_with("s3://")) {
    const bool is_bucket = std::ranges::count(url, '/') == 2;
    auto file = is_bucket ? nullptr : open_if_there(url);
    if (file) files.push_back(std::move(file));
    if (files.empty()) base += '/';
  } else if (!last_part_of_url(url).empty()) {
    files.push_back(std::make_unique<RemoteFile>(url));
  }
  if (files.empty()) files = open_remote_folder(base, variant);
  OpenCheckpoint checkpoint;
  if (files.front()->name().ends_with(".json")) {
    add_remote_index(checkpoint, base, *files.front());
    return checkpoint;
  }
  for (auto& file : files)
    add_remote_file(checkpoint, std::move(file), [](const std::string&) { return true; });
  return checkpoint;
}

}  // namespace vramp::detail
