// Every pair of operations on one name, run at once, has to equal one of their two orders in a
// model of the catalog.

#include <future>
#include <latch>
#include <map>
#include <thread>

#include "model/open_checkpoint.hpp"
#include "support/own_keeper.hpp"

namespace vramp::test {

enum class Step { load_old, load_new, wake, park, drop, attach };
enum class Start { absent, resident, parked, parked_with_alias };

namespace {

constexpr std::array kSteps{Step::load_old, Step::load_new, Step::wake,
                            Step::park,     Step::drop,     Step::attach};

/// What the documentation promises of the name "m", and of "alias", which has the old weights.
struct CatalogModel {
  std::string weights;  // Empty while the name does not exist.
  std::uint64_t generation = 0;
  bool has_alias = false;
  std::map<std::string, bool> is_parked;  // For each copy that has a name.
  std::set<std::string> attached;

  explicit CatalogModel(Start start) : has_alias(start == Start::parked_with_alias) {
    if (start == Start::absent) return;
    apply(Step::load_old);
    if (start != Start::resident) apply(Step::park);
  }

  std::string apply(Step step) {
    if (step == Step::load_old || step == Step::load_new) {
      const std::string loaded = step == Step::load_old ? "old" : "new";
      if (weights != loaded) rename_to(loaded, generation + 1);
      is_parked[weights] = false;
      return summary();
    }
    if (weights.empty()) return "not_found";
    if (step == Step::park && attached.contains(weights)) return "refused";
    if (step != Step::drop) is_parked[weights] = step == Step::park;
    if (step == Step::attach) return *attached.insert(weights).first;
    std::string held = summary();
    if (step == Step::drop) rename_to("", 0);
    return held;
  }

  void rename_to(const std::string& other, std::uint64_t next_generation) {
    if (weights != "old" || !has_alias) {
      is_parked.erase(weights);
      attached.erase(weights);
    }
    weights = other;
    generation = next_generation;
  }

  [[nodiscard]] std::string summary() const {
    return text("{} #{} parked={}", weights, generation, is_parked.at(weights));
  }

  [[nodiscard]] std::string listing() const {
    return (has_alias ? text("alias: old #1 parked={}; ", is_parked.at("old")) : "") +
           (weights.empty() ? "" : text("m: {}; ", summary()));
  }
};

std::string outcome_text(const std::string& one, const std::string& other,
                         const std::string& listing) {
  return text("{} | {} | {}", one, other, listing);
}

std::array<std::string, 2> allowed_outcomes(Start start, Step one, Step other) {
  CatalogModel forwards(start);
  CatalogModel backwards(start);
  const std::string one_first = forwards.apply(one);
  const std::string other_second = forwards.apply(other);
  const std::string other_first = backwards.apply(other);
  const std::string one_second = backwards.apply(one);
  return {outcome_text(one_first, other_second, forwards.listing()),
          outcome_text(one_second, other_first, backwards.listing())};
}

}  // namespace

class Races : public testing::TestWithParam<Start>, protected OwnKeeper {
 protected:
  fs::path old_file = folder.write("old", model_file({{"w", "old"}}));
  fs::path new_file = folder.write("new", model_file({{"w", "new"}}));
  Device& host = Device::open("host");

  static std::string summary(const BundleInfo& bundle) {
    return text("{} #{} parked={}", bundle.source.filename().native(), bundle.generation,
                bundle.parked);
  }

  /// An attached bundle stays in `held`, as it does in the model.
  std::string perform(Step step, std::optional<Bundle>& held) {
    try {
      if (step == Step::load_old || step == Step::load_new)
        return summary(load(step == Step::load_old ? old_file : new_file, "m", host).bundle);
      if (step == Step::attach) return read_back(held.emplace(attach("m")).at("w"));
      if (step == Step::drop) return summary(drop("m"));
      return summary(step == Step::wake ? wake("m") : park("m"));
    } catch (const Error& error) {
      return std::string(to_string(static_cast<Errc>(error.code().value())));
    }
  }

  void begin() {
    for (const std::string& name : names()) drop(name);
    if (GetParam() == Start::absent) return;
    load(old_file, "m", host);
    if (GetParam() == Start::parked_with_alias) load(old_file, "alias", host);
    if (GetParam() != Start::resident) park("m");
  }

  static std::string listing() {
    std::string all;
    for (const BundleInfo& bundle : list_bundles())
      all += text("{}: {}; ", bundle.name, summary(bundle));
    return all;
  }

  /// `race(one, other)` runs the two functions that it is given, and returns their results.
  template <class Race>
  void check_every_pair(Race race) {
    for (const Step one : kSteps) {
      for (const Step other : kSteps) {
        begin();
        std::array<std::optional<Bundle>, 2> held;
        const auto [first, second] =
            race([&] { return perform(one, held[0]); }, [&] { return perform(other, held[1]); });
        EXPECT_THAT(outcome_text(first, second, listing()),
                    testing::AnyOfArray(allowed_outcomes(GetParam(), one, other)))
            << "steps " << static_cast<int>(one) << " and " << static_cast<int>(other);
      }
    }
  }
};

INSTANTIATE_TEST_SUITE_P(, Races,
                         testing::Values(Start::absent, Start::resident, Start::parked,
                                         Start::parked_with_alias),
                         [](const auto& instance) { return std::to_string(instance.index); });

TEST_P(Races, ThatStartTogetherEqualSomeOrder) {
  for (const int lead_us : {0, 100, 300, 1000}) {
    check_every_pair([&](auto one, auto other) {
      std::latch ready(2);
      auto first = std::async(std::launch::async, [&] {
        ready.arrive_and_wait();
        return one();
      });
      ready.arrive_and_wait();
      std::this_thread::sleep_for(std::chrono::microseconds(lead_us));
      std::string second = other();
      return std::pair(first.get(), std::move(second));
    });
  }
}

// A claim on the old weights holds up whichever step has to read them, after it has looked at the
// name. The other step then overtakes it.
TEST_P(Races, InWhichOneIsHeldUpEqualSomeOrder) {
  BundleRecord old_weights;
  old_weights.name = "blocker";
  old_weights.storage.content = OpenCheckpoint::open(old_file).fingerprint();
  old_weights.storage.device_uuid = host.uuid();
  check_every_pair([&](auto one, auto other) {
    std::optional<LoadClaim> blocker;
    if (GetParam() != Start::resident) blocker.emplace(Claim{old_weights}, Deadline());
    auto first = std::async(std::launch::async, one);
    first.wait_for(std::chrono::milliseconds(10));
    auto second = std::async(std::launch::async, other);
    second.wait_for(std::chrono::milliseconds(30));
    blocker.reset();
    return std::pair(first.get(), second.get());
  });
}

}  // namespace vramp::test
