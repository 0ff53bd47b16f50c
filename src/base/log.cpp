#include "base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/rotating_file_sink.h>
#include <spdlog/sinks/stdout_sinks.h>

#include "base/lifetime.hpp"
#include "base/mutex.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "base/stopwatch.hpp"
#include "base/text.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

// The lock is ours, not the sink's, so that a forked child gets a fresh one.
struct Log {
  Log() {
    if (debug_setting()) open(std::make_shared<spdlog::sinks::stderr_sink_st>(), Echo::none);
  }

  void open(spdlog::sink_ptr sink, Echo echo) REQUIRES(mutex) {
    logger = std::make_unique<spdlog::logger>("vramp", std::move(sink));
    if (echo == Echo::to_stderr)
      logger->sinks().push_back(std::make_shared<spdlog::sinks::stderr_sink_st>());
    logger->set_pattern("%Y-%m-%d %T.%e vramp[%P]: %v");
    // A full disk costs the log its lines, and nothing else.
    logger->set_error_handler([](const std::string& /*message*/) {});
    logger->flush_on(spdlog::level::info);
  }

  Mutex mutex;
  std::unique_ptr<spdlog::logger> logger GUARDED_BY(mutex);
};

}  // namespace

void log(std::string_view message) noexcept {
  try {
    auto& state = process_local<Log>();
    const MutexLock lock(state.mutex);
    if (state.logger) state.logger->info(printable(message));
  } catch (...) {  // NOLINT(bugprone-empty-catch): there is nowhere left to report to.
  }
}

void log_to_file(const std::filesystem::path& path, Echo echo) {
  try {
    auto& state = process_local<Log>();
    const MutexLock lock(state.mutex);
    state.open(std::make_shared<spdlog::sinks::rotating_file_sink_st>(path.native(), kMiB, 1),
               echo);
  } catch (const spdlog::spdlog_ex& error) {
    throw Error(std::make_error_code(std::errc::io_error), path, error.what());
  }
}

void StepLog::ended(std::string_view step) {
  log(text("{} took {} ms", step, time_since(began_).count()));
  began_ = std::chrono::steady_clock::now();
}

}  // namespace vramp::detail
