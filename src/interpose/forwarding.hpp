#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// One signature that stands for every function of the driver, under the x86-64 calling convention:
// all the integer registers, two floating-point ones, and more of the stack than any of them takes.
// A stub puts its own identity in the third floating-point register, which none of them uses, and
// jumps to a function of this type. The preload library includes this too.

namespace vramp::detail {

using Word = std::uint64_t;

struct StackWords {
  std::array<Word, 12> words;
};

using AnyDriverFunction = int (*)(Word, Word, Word, Word, Word, Word, double, double, double,
                                  StackWords);

inline char* thread_pointer() { return static_cast<char*>(__builtin_thread_pointer()); }

/// What the preload library calls in libvramp: it gives the function that the program is to use
/// in place of the driver's `function` of that name. `spare_word` is how far from every thread's
/// thread_pointer() a null pointer lies for libvramp to use; a library that is loaded late has no
/// variable that is as quick to reach.
using Interceptor = void* (*)(const char* name, void* function, std::ptrdiff_t spare_word);
inline constexpr const char* kInterceptorSymbol = "vramp_private_intercept";

}  // namespace vramp::detail
