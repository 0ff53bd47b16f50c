#include "program/captures.hpp"

namespace vramp::detail {

void forget_captures_in(CUcontext context) {
  auto& captures = process_local<Captures>();
  const MutexLock lock(captures.mutex);
  std::erase_if(captures.open, [&](const auto& entry) { return entry.second == context; });
  set_open_captures(captures.open.size());
}

bool outside_captures(const std::function<void()>& step) {
  auto& captures = process_local<Captures>();
  const ReaderLock none_begins(captures.beginning);
  if (const MutexLock lock(captures.mutex); !captures.open.empty()) return false;
  step();
  return true;
}

}  // namespace vramp::detail
