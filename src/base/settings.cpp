#include "base/settings.hpp"

#include <unistd.h>

#include <charconv>
#include <cstdlib>

#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

Error wrong_setting(const char* name, std::string_view value, std::string_view expected) {
  return {Errc::invalid_argument, name,
          text("{} is {}, and must be {}", name, quote(value), expected)};
}

}  // namespace

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

// Not XDG_RUNTIME_DIR: cron jobs and containers lack it, and logging out removes it.
std::filesystem::path default_keeper_directory() { return text("/tmp/vramp-{}", geteuid()); }

std::filesystem::path keeper_directory_setting() {
  const auto chosen = environment("VRAMP_DIR").value_or(default_keeper_directory());
  std::error_code failure;
  auto absolute = std::filesystem::absolute(chosen, failure);
  if (failure) throw system_error(failure.value(), "find", chosen);
  return absolute;
}

std::optional<std::filesystem::path> state_directory_setting() {
  if (const auto state = environment("XDG_STATE_HOME"); state && state->starts_with('/'))
    return *state + "/vramp";
  if (const auto home = environment("HOME")) return *home + "/.local/state/vramp";
  return std::nullopt;
}

std::filesystem::path hub_cache_setting() {
  const std::string user = environment("HOME").value_or("");
  const std::string caches = environment("XDG_CACHE_HOME").value_or("~/.cache");
  const std::string home = environment("HF_HOME").value_or(caches + "/huggingface");
  const std::string cache = environment("HF_HUB_CACHE").value_or(home + "/hub");
  return cache.starts_with("~/") ? user + cache.substr(1) : cache;
}

std::optional<std::string> certificates_setting() {
  for (const char* name : {"AWS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (auto file = environment(name)) return file;
  }
  return std::nullopt;
}

std::optional<std::size_t> thread_count_setting() {
  const auto value = environment("VRAMP_THREADS");
  if (!value) return std::nullopt;
  std::size_t count = 0;
  const char* end = value->data() + value->size();
  if (std::from_chars(value->data(), end, count).ptr != end || count < 1 || count > 256) {
    throw wrong_setting("VRAMP_THREADS", *value, "a number from 1 to 256");
  }
  return count;
}

ReadPolicy read_policy_setting() {
  const auto value = environment("VRAMP_READ").value_or("auto");
  if (value == "auto") return ReadPolicy::automatic;
  if (value == "buffered") return ReadPolicy::buffered;
  if (value == "direct") return ReadPolicy::direct;
  throw wrong_setting("VRAMP_READ", value, "auto, buffered or direct");
}

bool gds_setting() {
  const auto value = environment("VRAMP_ENGINE").value_or("vramp");
  if (value != "vramp" && value != "gds")
    throw wrong_setting("VRAMP_ENGINE", value, "vramp or gds");
  return value == "gds";
}

std::string gds_library_setting() {
  return environment("VRAMP_GDS_LIBRARY").value_or("libcufile.so.0");
}

bool legacy_ipc_setting() { return environment("VRAMP_LEGACY_IPC").value_or("0") != "0"; }

bool trust_files_setting() { return environment("VRAMP_TRUST_FILES").value_or("0") != "0"; }

bool compression_setting() {
  const auto value = environment("VRAMP_COMPRESS").value_or("auto");
  if (value != "auto" && value != "off")
    throw wrong_setting("VRAMP_COMPRESS", value, "auto or off");
  return value == "auto";
}

WorkerPolicy worker_setting() {
  const auto value = environment("VRAMP_WORKER").value_or("auto");
  if (value == "auto") return WorkerPolicy::automatic;
  if (value == "on") return WorkerPolicy::on;
  if (value == "off") return WorkerPolicy::off;
  throw wrong_setting("VRAMP_WORKER", value, "auto, on or off");
}

bool debug_setting() { return environment("VRAMP_DEBUG").value_or("0") != "0"; }

}  // namespace vramp::detail
