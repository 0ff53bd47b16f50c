#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>

// Every environment variable that vramp reads, but for those of remote/aws_settings.hpp. An empty
// one counts as unset; a wrong one throws Error (invalid_argument).

namespace vramp::detail {

enum class ReadPolicy {
  automatic,  ///< The page cache for what is in it, O_DIRECT for the rest.
  buffered,
  direct,  ///< Wherever the file system allows it.
};

std::optional<std::string> environment(const char* name);

/// VRAMP_DIR, made absolute.
std::filesystem::path keeper_directory_setting();
std::filesystem::path default_keeper_directory();

/// vramp's folder under XDG_STATE_HOME, or under HOME; nothing without either.
std::optional<std::filesystem::path> state_directory_setting();

/// Where huggingface_hub keeps models, by HF_HUB_CACHE, HF_HOME, XDG_CACHE_HOME or HOME.
std::filesystem::path hub_cache_setting();

/// AWS_CA_BUNDLE, CURL_CA_BUNDLE or SSL_CERT_FILE.
std::optional<std::string> certificates_setting();

/// VRAMP_THREADS.
std::optional<std::size_t> thread_count_setting();

/// VRAMP_READ.
ReadPolicy read_policy_setting();

/// Whether VRAMP_ENGINE is gds.
bool gds_setting();

/// VRAMP_GDS_LIBRARY.
std::string gds_library_setting();

/// VRAMP_LEGACY_IPC.
bool legacy_ipc_setting();

/// VRAMP_TRUST_FILES.
bool trust_files_setting();

/// Whether VRAMP_COMPRESS is auto, and not off.
bool compression_setting();

enum class WorkerPolicy { automatic, on, off };

/// VRAMP_WORKER.
WorkerPolicy worker_setting();

/// VRAMP_DEBUG.
bool debug_setting();

}  // namespace vramp::detail
