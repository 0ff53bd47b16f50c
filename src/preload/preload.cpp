// What `vramp run` preloads. It sits in every descendant of the command, so it uses nothing but
// libc, and opens libvramp only when a program first reaches for the CUDA driver or NVML. It
// catches the two ways to do that: dlsym, and linking to the driver.

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <bit>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "interpose/forwarding.hpp"

// dlsym judges RTLD_NEXT and RTLD_DEFAULT by its return address, so the real one is jumped to.
// Each of the driver's functions gets a symbol that jumps through its Link.
asm(R"(
  .pushsection .text
  .globl dlsym
  .type dlsym, @function
dlsym:
  .cfi_startproc
  endbr64
  push %rdi
  .cfi_adjust_cfa_offset 8
  push %rsi
  .cfi_adjust_cfa_offset 8
  push %rsi
  .cfi_adjust_cfa_offset 8
  call vramp_look_up
  pop %rsi
  pop %rsi
  pop %rdi
  .cfi_adjust_cfa_offset -24
  test %rdx, %rdx
  jz 1f
  jmp *%rdx
1:
  ret
  .cfi_endproc

.Lunlinked:
  endbr64
  movq %r11, %xmm2
  jmp vramp_first_call

  .macro driver_function name
    .section .rodata
    .Lname_\name: .asciz "\name"
    .data
    .balign 8
    .Llink_\name: .quad .Lunlinked, .Lname_\name
    .text
    .globl \name
    .type \name, @function
    \name:
    endbr64
    lea .Llink_\name(%rip), %r11
    jmp *(%r11)
  .endm
  .include ")" VRAMP_DRIVER_FUNCTIONS_FILE R"("
  driver_function nvmlDeviceGetMemoryInfo
  driver_function nvmlDeviceGetMemoryInfo_v2
  .popsection
)");

namespace vramp::detail {
namespace {

using Dlsym = void* (*)(void*, const char*);

/// Either an answer, or the function that is to give it.
struct Lookup {
  void* answer;
  Dlsym ask;
};

struct Link {
  std::atomic<void*> target;
  const char* name;
};

constexpr int kSymbolNotFound = 302;  // CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND

// Nothing here takes a lock, or waits for a constructor: the loader's lock may be held, and other
// libraries' constructors may come first. Threads that race find the same answers.

Dlsym real_dlsym() {
  static std::atomic<void*> known{nullptr};
  if (known == nullptr) known = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
  return reinterpret_cast<Dlsym>(known.load());
}

Dl_info library_around(void* address) {
  Dl_info library{};
  dladdr(address, &library);
  return library;
}

Dl_info this_library() { return library_around(reinterpret_cast<void*>(&real_dlsym)); }

void* leave_alone(const char* /*name*/, void* function, std::ptrdiff_t /*spare_word*/) {
  return function;
}

Interceptor load_interceptor() {
  std::array<char, PATH_MAX + 32> path{};
  void* library = nullptr;
  if (realpath(this_library().dli_fname, path.data()) != nullptr) {
    constexpr auto kFromHere = std::to_array("/../libvramp.so");
    std::memcpy(std::strrchr(path.data(), '/'), kFromHere.data(), kFromHere.size());
    // A program that has its own copy must not get a second.
    library = dlopen("libvramp.so", RTLD_NOW | RTLD_NOLOAD);
    if (library == nullptr) library = dlopen(path.data(), RTLD_NOW);
  }
  if (void* found = library != nullptr ? real_dlsym()(library, kInterceptorSymbol) : nullptr)
    return reinterpret_cast<Interceptor>(found);
  const char* reason = dlerror();
  std::fprintf(stderr, "vramp: this program runs without vramp, which could not be loaded: %s\n",
               reason != nullptr ? reason : "its files are gone");
  return leave_alone;
}

void* intercepted(const char* name, void* function) {
  static std::atomic<Interceptor> known{nullptr};
  if (known == nullptr) known = load_interceptor();
  [[gnu::tls_model("initial-exec")]] static thread_local void* spare_word = nullptr;
  return known.load()(name, function, reinterpret_cast<char*>(&spare_word) - thread_pointer());
}

bool is_cuda_name(const char* name) {
  return name[0] == 'c' && name[1] == 'u' && name[2] >= 'A' && name[2] <= 'Z';
}

/// A sanitizer calls dlsym before its own strcmp works, so this calls nothing.
bool is_same_name(const char* one, const char* other) {
  for (; *one == *other; ++one, ++other) {
    if (*one == '\0') return true;
  }
  return false;
}

/// Of NVML's functions, only those that tell of a GPU's memory matter.
bool is_driver_name(const char* name) {
  return is_cuda_name(name) || is_same_name(name, "nvmlDeviceGetMemoryInfo") ||
         is_same_name(name, "nvmlDeviceGetMemoryInfo_v2");
}

void* in_driver(const char* name, int how) {
  static std::atomic<void*> cuda{nullptr};
  static std::atomic<void*> nvml{nullptr};
  const bool is_cuda = is_cuda_name(name);
  std::atomic<void*>& library = is_cuda ? cuda : nvml;
  if (library == nullptr) {
    if (void* opened = dlopen(is_cuda ? "libcuda.so.1" : "libnvidia-ml.so.1", how))
      library = opened;
  }
  return library != nullptr ? real_dlsym()(library, name) : nullptr;
}

}  // namespace

extern "C" [[gnu::used]] Lookup vramp_look_up(void* handle, const char* name) {
  const Dlsym real = real_dlsym();
  if (handle == RTLD_NEXT || !is_driver_name(name)) return {nullptr, real};
  void* const drivers = in_driver(name, RTLD_LAZY | RTLD_NOLOAD);
  void* const found = real(handle, name);
  if (found == nullptr) return {nullptr, real};
  if (found == drivers) return {intercepted(name, found), nullptr};
  // The symbols above must not make a program believe in a function that it does not have.
  if (drivers == nullptr && library_around(found).dli_fbase == this_library().dli_fbase)
    return {real(RTLD_NEXT, name), nullptr};
  return {nullptr, real};
}

extern "C" [[gnu::used]] int vramp_first_call(Word first, Word second, Word third, Word fourth,
                                              Word fifth, Word sixth, double first_float,
                                              double second_float, double stub, StackWords stack) {
  Link& link = *std::bit_cast<Link*>(stub);
  void* function = in_driver(link.name, RTLD_LAZY);
  if (function != nullptr) function = intercepted(link.name, function);
  if (function == nullptr) return kSymbolNotFound;
  link.target = function;
  return reinterpret_cast<AnyDriverFunction>(function)(first, second, third, fourth, fifth, sixth,
                                                       first_float, second_float, 0, stack);
}

}  // namespace vramp::detail
