#include "agent/meeting.hpp"

#include <fcntl.h>

#include <thread>

#include "base/settings.hpp"
#include "device/gate.hpp"
#include "protocol/keeper_directory.hpp"
#include "suspend/locks.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kOthersWork = "the queued work of the rest of its group";

}  // namespace

Meeting::Meeting(std::uint64_t number)
    : file_(Descriptor::open(KeeperDirectory::create(keeper_directory_setting()).lock_file(),
                             O_RDWR | O_CREAT)),
      byte_(kMeetingBytes.start + (number % kMeetingBytes.size)) {
  note_work_in_flight(true);
}

void Meeting::note_work_in_flight(bool has_some) const {
  try_lock_byte(file_.get(), byte_, has_some ? ByteLock::shared : ByteLock::none, "turns");
}

bool Meeting::has_another_work_in_flight() const noexcept {
  return is_byte_locked(file_.get(), byte_);
}

bool Meeting::stays_busy_elsewhere(Deadline::Clock::duration time, const Deadline& deadline) const {
  for (const auto end = Deadline::Clock::now() + time; has_another_work_in_flight();
       std::this_thread::sleep_for(100us)) {
    if (Deadline::Clock::now() >= end) return true;
    deadline.check(kOthersWork);
  }
  return false;
}

// Its work may also wait for one of its own calls, or the members may wait for each other. So it
// admits a call now and then, ever more rarely, so that long kernels cannot keep it busy.
bool Meeting::finish_own_work(const std::function<void(const Deadline&)>& await_own_work,
                              const Deadline& deadline) const {
  bool was_awaited = false;
  auto patience = 100ms;
  for (auto next_call = Deadline::Clock::now() + patience;;) {
    try {
      await_own_work(Deadline::after(10ms));
      return was_awaited;
    } catch (const Error& error) {
      if (error.code() != Errc::timed_out) throw;
      deadline.check(error.subject());
    }
    was_awaited = was_awaited || !has_another_work_in_flight();
    if (Deadline::Clock::now() < next_call) continue;
    admit_waiting_calls();
    patience *= 2;
    next_call = Deadline::Clock::now() + patience;
  }
}

void Meeting::drain(const std::function<void(const Deadline&)>& await_own_work,
                    const Deadline& deadline) const {
  // A member that follows too eagerly takes the lead, and the other then has to follow. The waits
  // grow each time, so that this ends.
  Deadline::Clock::duration grace = 10ms;
  for (bool is_first = true;; is_first = false) {
    const bool had_the_lead = finish_own_work(await_own_work, deadline);
    note_work_in_flight(false);
    if (had_the_lead) grace *= 2;
    if (!stays_busy_elsewhere(is_first || had_the_lead ? grace : grace / 32, deadline)) return;
    deadline.check(kOthersWork);
    // It locks before it looks again, so a member that finishes now still sees that it must wait.
    note_work_in_flight(true);
    if (has_another_work_in_flight()) admit_waiting_calls();
  }
}

}  // namespace vramp::detail
