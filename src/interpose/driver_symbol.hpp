#pragma once

#include <string>
#include <string_view>

namespace vramp::detail {

/// The version of CUDA whose cuda.h the hooks are held against.
inline constexpr int kNewestKnownCuda = 13050;

/// One version of one of the driver's functions. The versions differ in their arguments.
struct DriverSymbol {
  std::string versioned;               ///< "cuMemAlloc_v2".
  bool has_stream_per_thread = false;  ///< The symbol also ends in _ptsz or _ptds.

  /// From the symbol as the driver exports it.
  static DriverSymbol named(std::string_view symbol);

  /// What cuGetProcAddress gives for `name` to a caller that was built for `cuda_version`. It is
  /// right only for the functions that have hooks.
  static DriverSymbol chosen_for(std::string_view name, int cuda_version);
};

/// "cuMemAlloc" for "cuMemAlloc_v2".
inline std::string_view without_version(std::string_view symbol) {
  return symbol.substr(0, symbol.find('_'));
}

}  // namespace vramp::detail
