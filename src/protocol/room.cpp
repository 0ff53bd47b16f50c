#include "protocol/room.hpp"

#include <poll.h>

#include <algorithm>
#include <utility>

#include "base/failure.hpp"
#include "base/random.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"

namespace vramp::detail {

RoomClaim::RoomClaim(TenantReport claimant, StartKeeper start, const Deadline& deadline)
    : connection_(keeper_directory_setting(), start), report_(std::move(claimant)) {
  report_.id = unpredictable_number() | 1U;
  report_.name.resize(std::min(report_.name.size(), kNameLimit));
  report_.want.serial = 1;
  const auto reply = connection_.request(report_, {}, deadline);
  if (!reply) return;
  if (const auto* refusal = std::get_if<Refusal>(&reply->message)) refusal_ = *refusal;
  if (refusal_ && refusal_->is_final) require_granted();
  if (std::holds_alternative<Grant>(reply->message)) report_.grants_seen = 1;
}

void RoomClaim::require_granted() const {
  if (refusal_) throw no_room_from_keeper(*refusal_, bytes_on(report_.want.bytes, refusal_->uuid));
}

RoomClaim RoomClaim::for_one_off(std::string what, Want want, const Deadline& deadline) {
  return {{.tree = unpredictable_number(),
           .name = std::move(what),
           .role = Role::one_off,
           .want = std::move(want)},
          StartKeeper::if_bundles_are_named,
          deadline};
}

std::optional<RoomClaim> RoomClaim::for_memory(std::string what, const Device& device,
                                               std::size_t bytes, const Deadline& deadline) {
  if (device.kind() == DeviceKind::host) return std::nullopt;
  const std::size_t pieces =
      round_up(std::clamp<std::size_t>(bytes, 1, kLargestSize - (2 * kMiB)), 2 * kMiB);
  return for_one_off(std::move(what),
                     {.bytes = {{device.uuid(), static_cast<std::int64_t>(pieces)}}}, deadline);
}

void RoomClaim::note_taken() {
  if (is_granted()) note_taken(report_.want.bytes, 0);
}

void RoomClaim::note_taken(GpuBytes bytes, std::uint64_t pinned_bytes) {
  report_.own = std::move(bytes);
  report_.pinned_bytes = pinned_bytes;
  report_.want = {};
  connection_.post(report_, {});
}

void RoomClaim::note_prefilled(GpuBytes bytes, const Deadline& deadline) {
  if (!is_granted()) return;
  add_to(report_.promised, std::exchange(report_.want, {}).bytes);
  report_.prefilled = std::move(bytes);
  connection_.post(report_, deadline);
}

bool RoomClaim::await_end(std::chrono::milliseconds time) {
  pollfd news{socket().get(), POLLIN, 0};
  if (socket() && poll(&news, 1, static_cast<int>(time.count())) <= 0) return false;
  const auto reply = socket() ? connection_.next_message({}) : std::nullopt;
  return !reply || std::holds_alternative<Eviction>(reply->message);
}

std::optional<RoomSurvey> survey_room(StartKeeper start, const Deadline& deadline) {
  KeeperConnection connection(keeper_directory_setting(), start);
  while (auto reply = connection.request(AskOverview{}, {}, deadline)) {
    for (RoomSurvey survey; reply; reply = connection.receive(deadline)) {
      if (auto* tenant = std::get_if<TenantView>(&reply->message))
        survey.tenants.push_back(std::move(*tenant));
      if (auto* overview = std::get_if<Overview>(&reply->message))
        return RoomSurvey{std::move(*overview), std::move(survey.tenants)};
    }
  }
  return std::nullopt;
}

template <class Answer>
std::optional<Answer> ask_briefly(const Message& question) noexcept {
  std::optional<Answer> answer;
  failure_of([&] {
    const auto reply =
        KeeperConnection(keeper_directory_setting(), StartKeeper::if_bundles_are_named)
            .request(question, {}, Deadline::after(std::chrono::seconds(5)));
    if (reply) answer = std::get<Answer>(reply->message);
  });
  return answer;
}

template std::optional<Headroom> ask_briefly(const Message&) noexcept;
template std::optional<Place> ask_briefly(const Message&) noexcept;

}  // namespace vramp::detail
