#include "vramp/batch.hpp"

#include "io/batch_state.hpp"
#include "vramp/error.hpp"

namespace vramp {

Batch::Batch(std::size_t capacity) : state_(std::make_shared<detail::BatchState>(capacity)) {
  if (capacity == 0)
    throw Error(OpError::invalid_value, "batch", "a batch holds at least one entry");
}

Batch::Batch(Batch&& other) noexcept = default;

Batch& Batch::operator=(Batch&& other) noexcept {
  Batch taken(std::move(other));
  std::swap(state_, taken.state_);
  return *this;
}

Batch::~Batch() {
  if (state_) state_->close();
}

void Batch::submit(std::span<const BatchEntry> entries) {
  using namespace detail;
  std::vector<BatchState::Submission> checked;
  checked.reserve(entries.size());
  for (const BatchEntry& entry : entries) {
    auto& submission = checked.emplace_back(BatchState::Submission{entry.cookie});
    submission.refusal = failure_of([&] {
      submission.request =
          IoRequest::of(entry.file, entry.opcode, entry.buffer, entry.bytes, entry.offset);
    });
  }
  state_->submit(std::move(checked));
}

std::vector<BatchEvent> Batch::status(std::size_t least, std::size_t most,
                                      std::optional<std::chrono::nanoseconds> timeout,
                                      const Deadline& deadline) {
  return state_->status(least, most, timeout, deadline);
}

void Batch::cancel() { state_->cancel(); }

}  // namespace vramp
