#pragma once

#include "base/mutex.hpp"
#include "ipc/reader_state.hpp"

namespace vramp::compat {

/// One of CARMA's transfer buffers: a channel of the latest, which each user reads, and whose
/// writer it is for the length of a write. Thread-safe.
class Transfer {
 public:
  static std::shared_ptr<Transfer> create(const std::string& name, std::size_t bytes,
                                          bool is_board);
  explicit Transfer(std::shared_ptr<detail::NamedObject> channel);

  void write(const void* source, std::size_t bytes);
  void read(void* target, std::size_t capacity);

  [[nodiscard]] std::size_t capacity() const noexcept { return reader_->ring.slot_bytes; }
  [[nodiscard]] std::size_t content_bytes() const noexcept;
  [[nodiscard]] detail::NamedObject& object() const noexcept { return *channel_; }

 private:
  void await_write();

  std::shared_ptr<detail::NamedObject> channel_;
  std::shared_ptr<detail::ReaderState> reader_;
  detail::Mutex reading_;
  std::uint64_t last_read_ GUARDED_BY(reading_) = 0;
  std::uint64_t seen_deaths_;
};

}  // namespace vramp::compat
