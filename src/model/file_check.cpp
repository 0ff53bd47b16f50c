#include "model/file_check.hpp"

#include <exception>
#include <memory>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "model/folder.hpp"

namespace vramp::detail {
namespace {

bool shows_a_change(const Error& error) {
  return error.code() == Errc::not_found || error.code() == Errc::invalid_file ||
         error.code() == Errc::file_changed || error.code() == std::errc::not_a_directory;
}

FileCheck check_failed(const std::exception& failure) {
  const auto* error = dynamic_cast<const Error*>(&failure);
  if (error != nullptr && error->code() == Errc::file_changed) return {FileCheck::State::changed};
  return {FileCheck::State::unreadable, cause_of(failure)};
}

FileCheck check_files(const StorageRecord& storage, const std::string& source) {
  const std::filesystem::path location = reopen_files(storage).location;
  bool is_superseded = false;
  failure_of([&] {
    is_superseded = !source.empty() && real_location(source) != location &&
                    OpenCheckpoint::open(source, storage.reading).fingerprint() != storage.content;
  });
  return {is_superseded ? FileCheck::State::superseded : FileCheck::State::unchanged};
}

}  // namespace

OpenCheckpoint reopen_files(const StorageRecord& storage) {
  std::exception_ptr other_failure;
  for (const std::string& location : storage.locations) {
    try {
      OpenCheckpoint checkpoint = OpenCheckpoint::open(location, storage.reading);
      if (checkpoint.fingerprint() == storage.content) return checkpoint;
    } catch (const Error& error) {
      if (!shows_a_change(error)) other_failure = std::current_exception();
    }
  }
  if (other_failure) std::rethrow_exception(other_failure);
  if (storage.locations.empty()) throw Error(Errc::file_changed, "", "no local file has its bytes");
  const std::string& latest = storage.locations.front();
  throw Error(Errc::file_changed, latest,
              text("{} has changed since it was loaded, or has gone", quote(latest)),
              "It stays parked. `vramp load` gives the name to what is there now.");
}

std::future<FileCheck> start_file_check(StorageRecord storage, std::string source,
                                        const std::function<void()>& when_done) {
  const auto result = std::make_shared<std::promise<FileCheck>>();
  std::future<FileCheck> future = result->get_future();
  try {
    start_thread("vramp-check", [result, storage = std::move(storage), source = std::move(source),
                                 when_done] {
      try {
        result->set_value(check_files(storage, source));
      } catch (const std::exception& failure) {
        result->set_value(check_failed(failure));
      }
      when_done();
    }).detach();
  } catch (const Error& failure) {
    result->set_value(check_failed(failure));
    when_done();
  }
  return future;
}

}  // namespace vramp::detail
