#pragma once

#include <cufile.h>

#include <chrono>

#include "io/request.hpp"

// They count nothing while statistics are off. Thread-safe.

namespace vramp::compat {

using Counter = CUfileOpCounter_t CUfileStatsLevel1_t::*;
using Moment = std::chrono::steady_clock::time_point;

int statistics_level() noexcept;
void set_statistics_level(int level) noexcept;

void count_call(Counter counter, bool succeeded) noexcept;

inline CUfileError_t counted(Counter counter, CUfileError_t outcome) {
  count_call(counter, outcome.err == CU_FILE_SUCCESS);
  return outcome;
}

void count_transfer(Opcode opcode, const Device* gpu, const detail::IoResult& result,
                    Moment start) noexcept;
void count_submission(std::span<const CUfileIOParams_t> entries, bool succeeded,
                      Moment start) noexcept;

}  // namespace vramp::compat
