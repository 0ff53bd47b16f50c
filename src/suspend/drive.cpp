#include "suspend/drive.hpp"

#include "base/failure.hpp"

namespace vramp::detail {
namespace {

Coordinator::Reply reply_after(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
    return Coordinator::Reply::done;
  } catch (const Error& error) {
    return error.code() == Errc::not_found ? Coordinator::Reply::died : Coordinator::Reply::failed;
  } catch (...) {
    return Coordinator::Reply::failed;
  }
}

}  // namespace

void drive(Coordinator& coordinator, const std::function<void(const Coordinator::Order&)>& take) {
  std::exception_ptr first_failure;
  std::exception_ptr last_death;
  while (const auto order = coordinator.next()) {
    const std::exception_ptr failure = failure_of([&] { take(*order); });
    const Coordinator::Reply reply = reply_after(failure);
    if (reply == Coordinator::Reply::died) last_death = failure;
    if (reply == Coordinator::Reply::failed && !first_failure) first_failure = failure;
    coordinator.note(order->member, reply);
  }
  if (coordinator.outcome() != Coordinator::Outcome::reached)
    std::rethrow_exception(first_failure ? first_failure : last_death);
}

}  // namespace vramp::detail
