// iceoryx for `vramp bench ipc --peers`: messages of 64 bytes, polled for. `make bench` builds it,
// and starts iceoryx's daemon.

#include <iceoryx_posh/popo/untyped_publisher.hpp>
#include <iceoryx_posh/popo/untyped_subscriber.hpp>
#include <iceoryx_posh/runtime/posh_runtime.hpp>

namespace {

constexpr std::uint32_t kBytes = 64;

iox::popo::UntypedPublisher* publisher = nullptr;
iox::popo::UntypedSubscriber* subscriber = nullptr;
void* loaned = nullptr;
const void* taken = nullptr;

}  // namespace

extern "C" void vramp_peer_open(int serves) {
  using Id = iox::capro::IdString_t;
  const Id own = serves != 0 ? Id("server") : Id("partner");
  const Id other = serves != 0 ? Id("partner") : Id("server");
  iox::log::LogManager::GetLogManager().SetDefaultLogLevel(iox::log::LogLevel::kError,
                                                           iox::log::LogLevelOutput::kHideLogLevel);
  iox::runtime::PoshRuntime::initRuntime(own);
  publisher = new iox::popo::UntypedPublisher({"vramp", "bench", own});
  subscriber = new iox::popo::UntypedSubscriber({"vramp", "bench", other});
  while (!publisher->hasSubscribers() ||
         subscriber->getSubscriptionState() != iox::SubscribeState::SUBSCRIBED) {
  }
}

extern "C" void* vramp_peer_loan() { return loaned = publisher->loan(kBytes).value(); }
extern "C" void vramp_peer_publish() { publisher->publish(loaned); }
extern "C" void vramp_peer_release() { subscriber->release(taken); }

extern "C" const void* vramp_peer_take() {
  for (;;) {
    const auto next = subscriber->take();
    if (!next.has_error()) return taken = next.value();
  }
}
