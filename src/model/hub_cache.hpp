#pragma once

#include <filesystem>
#include <string>

namespace vramp::detail {

/// The folder that a user means by `word`. That is `word` itself, unless no such path exists and it
/// is the id of a model in the Hugging Face cache, or a `revision` is given. Nothing is downloaded.
/// Throws Error (not_found) for an id or a revision that the cache lacks.
std::filesystem::path resolve_hub_id(const std::filesystem::path& word,
                                     const std::string& revision);

}  // namespace vramp::detail
