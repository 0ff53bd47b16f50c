#include "compat/cufile/cufile_boundary.hpp"
#include "compat/cufile/cufile_statistics.hpp"
#include "io/batch_state.hpp"

namespace vramp::compat {
namespace {

constexpr unsigned kLargestBatch = 256;

Handles<Batch>& batches() { return detail::process_local<Handles<Batch>>(); }

detail::BatchState::Submission submission_of(const CUfileIOParams_t& entry) {
  detail::BatchState::Submission submission{reinterpret_cast<std::uintptr_t>(entry.cookie)};
  submission.refusal = detail::failure_of([&] {
    if (std::bit_cast<BatchMode>(entry.mode) != BatchMode::batch) refuse(OpError::invalid_value);
    const auto& [base, file_offset, buffer_offset, bytes] = entry.u.batch;
    submission.request =
        request_of(std::bit_cast<Opcode>(entry.opcode), file_of(entry.fh),
                   detail::BufferExtent::of(base), bytes, file_offset, buffer_offset);
  });
  return submission;
}

std::optional<std::chrono::nanoseconds> duration_of(const timespec* timeout) {
  constexpr time_t kForEver = 1'000'000'000;
  if (timeout == nullptr || timeout->tv_sec >= kForEver) return std::nullopt;
  if (timeout->tv_sec < 0 || timeout->tv_nsec < 0) refuse(OpError::invalid_value);
  return std::chrono::seconds(timeout->tv_sec) + std::chrono::nanoseconds(timeout->tv_nsec);
}

}  // namespace
}  // namespace vramp::compat

using namespace vramp;
using namespace vramp::compat;

CUfileError_t cuFileBatchIOSetUp(CUfileBatchHandle_t* batch_idp, unsigned nr) {
  return counted(&CUfileStatsLevel1_t::batch_setup_ops, guarded([&] {
    open_driver_if_closed();
    required(batch_idp);
    if (nr > kLargestBatch) refuse(OpError::invalid_value);
    *batch_idp =
        batches().add(std::make_shared<Batch>(nr), [](const Batch& /*other*/) { return false; });
  }));
}

CUfileError_t cuFileBatchIOSubmit(CUfileBatchHandle_t batch_idp, unsigned nr,
                                  CUfileIOParams_t* iocbp, unsigned int flags) {
  const Moment start = std::chrono::steady_clock::now();
  const CUfileError_t outcome = guarded([&] {
    const auto batch = batches().at(batch_idp, OpError::invalid_value);
    if (nr == 0 || flags != 0) refuse(OpError::invalid_value);
    std::vector<detail::BatchState::Submission> entries;
    entries.reserve(nr);
    for (const CUfileIOParams_t& entry : std::span(&required(iocbp), nr))
      entries.push_back(submission_of(entry));
    batch->state().submit(std::move(entries));
  });
  const bool succeeded = outcome.err == CU_FILE_SUCCESS;
  count_submission({iocbp, succeeded ? nr : 0}, succeeded, start);
  return outcome;
}

CUfileError_t cuFileBatchIOGetStatus(CUfileBatchHandle_t batch_idp, unsigned min_nr, unsigned* nr,
                                     CUfileIOEvents_t* iocbp, timespec* timeout) {
  return guarded([&] {
    const auto batch = batches().at(batch_idp, OpError::invalid_value);
    if (required(nr) < min_nr || iocbp == nullptr) refuse(OpError::invalid_value);
    const std::vector<BatchEvent> events = batch->status(min_nr, *nr, duration_of(timeout));
    *nr = 0;
    for (const BatchEvent& event : events) {
      iocbp[(*nr)++] = {reinterpret_cast<void*>(event.cookie),
                        static_cast<CUfileStatus_t>(event.status),
                        event.error ? static_cast<std::size_t>(-event.error.value()) : event.bytes};
      count_call(&CUfileStatsLevel1_t::batch_complete_ops, event.status == Status::complete);
    }
  });
}

CUfileError_t cuFileBatchIOCancel(CUfileBatchHandle_t batch_idp) {
  return counted(&CUfileStatsLevel1_t::batch_cancel_ops,
                 guarded([&] { batches().at(batch_idp, OpError::invalid_value)->cancel(); }));
}

void cuFileBatchIODestroy(CUfileBatchHandle_t batch_idp) {
  // Another thread may be in a call, and so keep the object.
  counted(&CUfileStatsLevel1_t::batch_destroy_ops,
          guarded([&] { batches().at(batch_idp, OpError::invalid_value)->state().close(); }));
  batches().remove(batch_idp);
}
