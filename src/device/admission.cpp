#include "device/admission.hpp"

#include "base/lifetime.hpp"

namespace vramp::detail {

Admission* admission() noexcept { return process_local<std::atomic<Admission*>>(); }
void set_admission(Admission& keeper) noexcept {
  process_local<std::atomic<Admission*>>() = &keeper;
}

}  // namespace vramp::detail
