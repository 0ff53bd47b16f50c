#pragma once

#include <array>
#include <map>
#include <vector>

#include "base/mutex.hpp"
#include "device/cuda/driver.hpp"
#include "vramp/device.hpp"

// What the program's queries are told while it sleeps. prepare_answers() fills it.

namespace vramp::detail {

struct KnownGpu {
  std::map<CUdevice_attribute, int> attributes;
  std::array<char, 256> name{};
  CUuuid uuid{};
  std::size_t total = 0;
  unsigned flags = 0;
  int is_active = 0;
};

struct Answers {
  std::vector<KnownGpu> gpus;
  int version = 0;

  // Null unless just one context is active.
  CUcontext context = nullptr;
  CUdevice device = 0;
  MemoryInfo memory;
};

}  // namespace vramp::detail
