#include "model/folder.hpp"

#include <algorithm>
#include <optional>
#include <set>
#include <sstream>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/text_file.hpp"
#include "format/foreign_files.hpp"
#include "format/index.hpp"
#include "format/json_events.hpp"
#include "model/weight_names.hpp"
#include "remote/url.hpp"
#include "transfer/source_file.hpp"

namespace vramp::detail {
namespace {

namespace fs = std::filesystem;

bool is_folder(const fs::path& path) {
  std::error_code left_for_open_to_report;
  return fs::is_directory(path, left_for_open_to_report);
}

std::set<std::string> list_folder(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code failure;
  for (fs::directory_iterator entry(folder, failure); !failure && entry != fs::directory_iterator();
       entry.increment(failure)) {
    names.insert(entry->path().filename());
  }
  if (failure) throw system_error(failure.value(), "list", folder);
  return names;
}

Error undecided(const fs::path& folder, const WeightName& one, const WeightName& other) {
  return invalid_file(folder,
                      text("is ambiguous: it holds both {} and {}, and no index or rule decides "
                           "between them",
                           quote(one.file), quote(other.file)),
                      "Name the file or the index to load, or move the others away.");
}

/// Other variants than the wanted one count only where their plain weights are absent.
std::vector<WeightName> weights_in(const fs::path& folder, const std::set<std::string>& names,
                                   const std::string& variant) {
  std::vector<WeightName> weights;
  std::set<std::string> plain_families;
  for (const std::string& name : names) {
    auto parsed = WeightName::parse(name);
    if (!parsed || is_folder(folder / name)) continue;
    if (parsed->variant.empty()) plain_families.insert(parsed->family);
    weights.push_back(std::move(*parsed));
  }
  const bool has_variant =
      !variant.empty() &&
      std::ranges::find(weights, variant, &WeightName::variant) != weights.end();
  std::erase_if(weights, [&](const WeightName& weight) {
    return has_variant ? weight.variant != variant
                       : !weight.variant.empty() && plain_families.contains(weight.family);
  });
  return weights;
}

std::optional<WeightName> choose_index(const fs::path& folder, std::vector<WeightName> weights) {
  std::erase_if(weights, [](const WeightName& weight) { return !weight.is_index; });
  const auto unconventional = [](const WeightName& index) { return !index.is_conventional(); };
  if (!std::all_of(weights.begin(), weights.end(), unconventional)) {
    std::erase_if(weights, unconventional);
  }
  if (weights.size() > 1) throw undecided(folder, weights[0], weights[1]);
  return weights.empty() ? std::nullopt : std::optional(weights[0]);
}

/// Whether `index` decides, given that the folder may also hold weights in a single file.
bool index_stands(const fs::path& folder, const WeightName& index,
                  const std::vector<WeightName>& weights) {
  const auto single = std::find_if(weights.begin(), weights.end(), [&](const WeightName& weight) {
    return !weight.is_index && weight.shards == 0 &&
           (weight.family == index.family ||
            (weight.is_conventional() && !index.is_conventional()));
  });
  if (single == weights.end()) return true;
  std::set<std::string> shards;
  for (auto& [name, shard] :
       parse_index(read_small_file(folder / index.file), folder / index.file)) {
    shards.insert(std::move(shard));
  }
  if (single->family != index.family && !shards.contains(single->file))
    throw undecided(folder, index, *single);
  // Saving a sharded model again as one file removes its shards, and leaves their index behind.
  return std::any_of(shards.begin(), shards.end(), [&](const std::string& shard) {
    std::error_code absent;
    return fs::exists(fs::symlink_status(folder / shard, absent));
  });
}

void require_one_set(const fs::path& folder, const std::vector<WeightName>& weights) {
  const auto is_consolidated = [](const WeightName& weight) {
    return weight.family.starts_with("consolidated");
  };
  const WeightName& first = weights.front();
  std::set<std::size_t> shards;
  for (const WeightName& weight : weights) {
    const bool same_set = weight.shards == first.shards && weight.variant == first.variant &&
                          is_consolidated(weight) == is_consolidated(first) &&
                          (weight.shards == 0 || weight.family == first.family);
    if (!same_set) throw undecided(folder, first, weight);
    shards.insert(weight.shard);
  }
  std::size_t missing = shards.contains(0) ? 0 : 1;  // Some writers count from zero.
  while (shards.contains(missing)) ++missing;
  if (shards.size() >= first.shards && missing > *shards.rbegin()) return;
  throw Error(Errc::not_found, folder,
              text("{} is incomplete: shard {:05}-of-{:05} of {} is missing",
                   quote(folder.native()), missing, first.shards, quote(first.family)),
              "Download the model again.");
}

/// Saving a model again with another shard size leaves earlier files behind. This is the file or
/// the index that transformers then loads, where that is not the folder's index.
std::optional<std::string> choice_of_transformers(const fs::path& folder,
                                                  const std::set<std::string>& names) {
  if (!names.contains("config.json")) return std::nullopt;
  std::string named;
  try {
    named = parse_named_weights(read_small_file(folder / "config.json"), folder / "config.json");
  } catch (const Error& error) {
    // A config that transformers cannot read either has no say.
    if (error.code() != Errc::invalid_file && error.code() != Errc::not_found) throw;
  }
  if (names.contains(named)) return named;
  const std::string single = "model.safetensors";
  const fs::path index = folder / (single + ".index.json");
  if (!names.contains(single) || !names.contains(index.filename())) return std::nullopt;
  const bool is_a_shard =
      std::ranges::any_of(parse_index(read_small_file(index), index),
                          [&](const auto& tensor) { return tensor.second == single; });
  return is_a_shard ? std::nullopt : std::optional(single);
}

Component component_of_file(const fs::path& file) {
  return file.extension() == ".json" ? Component{{}, file, {}} : Component{{}, {}, {file}};
}

/// Nothing if the folder itself holds no safetensors.
std::optional<Component> component_in(const fs::path& folder, const std::set<std::string>& names,
                                      const std::string& variant) {
  auto weights = weights_in(folder, names, variant);
  if (weights.empty()) return std::nullopt;
  const bool is_that_variant = !variant.empty() && weights.front().variant == variant;
  if (const auto chosen = weights.size() > 1 && !is_that_variant
                              ? choice_of_transformers(folder, names)
                              : std::nullopt)
    return component_of_file(folder / *chosen);
  Component component;
  if (const auto index = choose_index(folder, weights);
      index && index_stands(folder, *index, weights)) {
    component.index = folder / index->file;
    return component;
  }
  std::erase_if(weights, [](const WeightName& weight) { return weight.is_index; });
  require_one_set(folder, weights);
  for (const WeightName& weight : weights) component.files.push_back(folder / weight.file);
  return component;
}

void refuse_pickles(const fs::path& folder, const std::set<std::string>& names) {
  const auto pickle = std::find_if(names.begin(), names.end(), has_pickle_extension);
  if (pickle != names.end()) throw pickle_error(folder / *pickle);
}

/// A sub-folder each: those `listed`, or, if there is no list, all that are not hidden.
std::vector<Component> components_below(const fs::path& folder, const std::set<std::string>& names,
                                        const std::set<std::string>& listed,
                                        const std::string& variant) {
  std::vector<Component> components;
  for (const std::string& name : names) {
    const bool wanted = listed.empty() ? !name.starts_with('.') : listed.contains(name);
    if (!wanted || !is_folder(folder / name)) continue;
    const auto inside = list_folder(folder / name);
    if (auto component = component_in(folder / name, inside, variant)) {
      component->prefix = name + '.';
      components.push_back(std::move(*component));
    } else {
      refuse_pickles(folder / name, inside);
    }
  }
  return components;
}

void require_complete(const fs::path& folder, const std::set<std::string>& listed,
                      const std::vector<Component>& components) {
  for (const std::string& name : listed) {
    const auto is_this = [&](const Component& component) { return component.prefix == name + '.'; };
    if (!always_has_weights(name) || std::any_of(components.begin(), components.end(), is_this))
      continue;
    throw Error(Errc::not_found, folder / name,
                text("the weights in {} are missing, which model_index.json lists",
                     quote((folder / name).native())),
                "Download the model again, or load its components one by one.");
  }
}

void refuse_training_run(const fs::path& folder, const std::vector<Component>& components) {
  for (const Component& component : components) {
    if (components.size() < 2 || !component.prefix.starts_with("checkpoint-")) continue;
    throw invalid_file(folder, "is ambiguous: it holds several checkpoints of a training run",
                       "Name the sub-folder to load.");
  }
}

bool is_repository(const fs::path& folder) {
  return folder.filename().native().starts_with("models--");
}

/// In a Hugging Face cache, a repository's folder stands for the snapshot of its main branch. A
/// download by commit or by tag writes no such branch, and then a lone snapshot is meant.
fs::path snapshot_of(fs::path folder) {
  std::error_code left_as_it_is;
  if (const fs::path real = fs::canonical(folder, left_as_it_is);
      real.filename() == "snapshots" && is_repository(real.parent_path()))
    folder = real.parent_path();
  const fs::path snapshots = folder / "snapshots";
  const fs::path branch = folder / "refs/main";
  if (!is_folder(snapshots)) return folder;
  const auto names = list_folder(folder);
  if (!names.contains("refs") && !names.contains("blobs") && names.size() > 1) return folder;
  const auto commits = list_folder(snapshots);
  if (!names.contains("refs") || !list_folder(folder / "refs").contains("main")) {
    if (commits.size() == 1) return snapshots / *commits.begin();
    throw invalid_file(folder,
                       text("is ambiguous: it holds {}, and no refs/main decides between them",
                            count_of(commits.size(), "snapshot")),
                       "Name a folder in snapshots/.");
  }
  std::string commit;
  std::istringstream(decode_text(read_small_file(branch), branch)) >> commit;
  if (commits.contains(commit)) return snapshots / commit;
  const char* const advice = "Download the model again, or name a folder in snapshots/.";
  if (commit.empty()) throw invalid_file(branch, "is empty, so it names no snapshot", advice);
  throw Error(
      Errc::not_found, branch,
      text("{} names the snapshot {}, which is missing", quote(branch.native()), quote(commit)),
      advice);
}

std::vector<Component> components_of_folder(const fs::path& folder, const std::string& variant) {
  const auto names = list_folder(folder);
  // A pipeline often has a single-file export of itself on top, so its components come first.
  if (names.contains("model_index.json")) {
    const auto list = folder / "model_index.json";
    const auto listed = parse_components(read_small_file(list), list);
    auto components = components_below(folder, names, listed, variant);
    if (!components.empty()) {
      require_complete(folder, listed, components);
      return components;
    }
  }
  if (auto component = component_in(folder, names, variant)) return {std::move(*component)};
  refuse_pickles(folder, names);
  auto components = components_below(folder, names, {}, variant);
  refuse_training_run(folder, components);
  if (!components.empty()) return components;
  throw Error(
      Errc::not_found, folder, text("{} holds no safetensors files", quote(folder.native())),
      "Name a *.safetensors file, a *.safetensors.index.json, or the folder that has them.");
}

/// On the Hugging Face Hub a file's address ends in REPOSITORY/resolve/REVISION/FILE.
std::string default_name_of_url(const std::string& url) {
  fs::path path = public_url(url);
  const auto weights = WeightName::parse(path.filename());
  if (weights && !weights->is_index && !weights->is_generic())
    return printable(path.stem().native());
  if (weights || !path.has_filename()) path = path.parent_path();
  if (path.parent_path().filename() == "resolve") path = path.parent_path().parent_path();
  return printable(path.filename().native());
}

}  // namespace

std::vector<Component> find_components(const fs::path& path, const std::string& variant) {
  require_no_nul(path);
  std::vector<Component> components = is_folder(path)
                                          ? components_of_folder(snapshot_of(path), variant)
                                          : std::vector{component_of_file(path)};
  const auto is_that_variant = [&](const Component& one) {
    const auto name = WeightName::parse((one.files.empty() ? one.index : one.files[0]).filename());
    return name && name->variant == variant;
  };
  if (variant.empty() || std::ranges::any_of(components, is_that_variant)) return components;
  throw Error(Errc::not_found, path,
              text("{} has no weights of the variant {}", quote(path.native()), quote(variant)),
              "Those are named as in model.fp16.safetensors. To convert weights, give a dtype.");
}

fs::path real_location(const fs::path& path) {
  std::error_code failure;
  // An index lists its shards relative to the folder that it was found in, so a link to one stays.
  const bool is_index = !is_folder(path) && path.extension() == ".json";
  const fs::path found =
      is_index ? fs::canonical(fs::absolute(path, failure).parent_path(), failure) / path.filename()
               : fs::canonical(is_folder(path) ? snapshot_of(path) : path, failure);
  // A file that is open but has no name left is found only the way it was given.
  return failure ? fs::absolute(path, failure) : found;
}

fs::path model_of(const fs::path& path) {
  fs::path whole = path.has_filename() ? path : path.parent_path();
  const auto weights = WeightName::parse(whole.filename());
  if (weights && weights->shards == 0 && weights->is_conventional())
    whole = weights->variant.empty() ? whole.parent_path() : whole.parent_path() / weights->variant;
  fs::path model;
  for (auto part = whole.begin(); part != whole.end(); ++part) {
    const bool is_snapshot =
        *part == "snapshots" && std::next(part) != whole.end() && is_repository(model);
    if (is_snapshot) {
      ++part;
    } else {
      model /= *part;
    }
  }
  return model;
}

std::string shown_path(const fs::path& path) {
  return is_url(path.native()) ? public_url(path.native()) : path.native();
}

std::string default_bundle_name(const fs::path& path) {
  if (is_url(path.native())) return default_name_of_url(path);
  // So many files are called model.safetensors that their folder has to tell them apart.
  const auto weights = WeightName::parse(path.filename());
  const bool generic = weights && weights->shards == 0 && weights->is_generic();
  if (!is_folder(path) && path.extension() != ".json" && !generic)
    return printable(path.stem().native());
  std::error_code stays_relative;
  fs::path folder = fs::absolute(path, stays_relative).lexically_normal();
  if (!is_folder(path) || !folder.has_filename()) folder = folder.parent_path();
  if (folder.parent_path().filename() == "snapshots") folder = folder.parent_path().parent_path();
  std::string name = folder.filename();
  if (name.starts_with("models--")) name.erase(0, name.rfind("--") + 2);
  return name.empty() ? "model" : printable(name);
}

std::string read_small_file(const fs::path& path) {
  const SourceFile file(path);
  if (file.stamp().bytes > kIndexLimit) {
    throw invalid_file(path, text("is refused: its size, {} bytes, is past the limit of {}",
                                  file.stamp().bytes, kIndexLimit));
  }
  return file.read_text(0, file.stamp().bytes);
}

}  // namespace vramp::detail
