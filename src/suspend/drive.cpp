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

bool has_ended(const std::exception_ptr& failure) {
  return reply_after(failure) == Coordinator::Reply::died;
}

void drive(Coordinator& coordinator, const std::function<void(const Coordinator::Order&)>& take) {
  drive_in_parallel(coordinator, [&](const Coordinator::Order& order) {
    take(order);
    return OrderUnderWay();
  });
}

void drive_in_parallel(Coordinator& coordinator,
                       const std::function<OrderUnderWay(const Coordinator::Order&)>& begin) {
  std::exception_ptr first_failure;
  std::exception_ptr last_death;
  const auto note = [&](std::size_t member, const std::exception_ptr& failure) {
    const Coordinator::Reply reply = reply_after(failure);
    if (reply == Coordinator::Reply::died) last_death = failure;
    if (reply == Coordinator::Reply::failed && !first_failure) first_failure = failure;
    coordinator.note(member, reply);
  };
  while (!coordinator.is_finished()) {
    std::vector<std::pair<std::size_t, OrderUnderWay>> under_way;
    while (const auto order = coordinator.next()) {
      OrderUnderWay finish;
      const std::exception_ptr failure = failure_of([&] { finish = begin(*order); });
      if (finish) {
        under_way.emplace_back(order->member, std::move(finish));
      } else {
        note(order->member, failure);
      }
    }
    for (const auto& [member, finish] : under_way) note(member, failure_of(std::cref(finish)));
  }
  if (coordinator.outcome() != Coordinator::Outcome::reached)
    std::rethrow_exception(first_failure ? first_failure : last_death);
}

}  // namespace vramp::detail
