#include "base/lifetime.hpp"

#include <pthread.h>

#include <cstdlib>

#include "base/text.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

std::atomic<bool> exiting{false};

// Registered when the library loads: a lazy registration could itself be cut in half by a fork.
[[gnu::constructor]] void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { ++forks_so_far; });
}

}  // namespace

std::atomic<std::uint32_t> forks_so_far{0};

void ForkGuard::check(std::string_view subject) const {
  if (!inherited()) return;
  throw Error(Errc::forked, std::string(subject),
              text("this object on {} was inherited across fork()", subject),
              "Load or attach again in the child, or start it with the 'spawn' method.");
}

void watch_for_exit() {
  if (std::atexit([] { exiting = true; }) != 0) throw std::bad_alloc();
}

bool process_exiting() noexcept { return exiting; }

}  // namespace vramp::detail
