#include "vramp/native.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "vramp/error.hpp"

namespace vramp {
namespace {

constexpr std::string_view kPtxBlanks = " \t\r\n";

/// From the PTX ISA's release history: for each major version, the CUDA of each minor one.
constexpr std::array<std::array<int, 9>, 9> kCudaForPtx{{
    {1000, 1010, 2000, 2010, 2020},
    {3000, 3010, 3020, 4000},
    {4010, 5000, 5050},
    {6000, 6050, 7000, 7050},
    {8000},
    {9000, 9010, 9020, 10000, 10010, 10020},
    {11000, 11010, 11020, 11030, 11040, 11050, 11060, 11070, 11080},
    {12000, 12010, 12020, 12030, 12040, 12050, 12070, 12080, 12090},
    {13000, 13010, 13020, 13030, 13040, 13050},
}};

std::string_view after_blanks_and_comments(std::string_view ptx) {
  for (;;) {
    ptx.remove_prefix(std::min(ptx.size(), ptx.find_first_not_of(kPtxBlanks)));
    if (!ptx.starts_with("//") && !ptx.starts_with("/*")) return ptx;
    const std::string_view closer = ptx[1] == '/' ? "\n" : "*/";
    const std::size_t end = ptx.find(closer, 2);
    if (end == std::string_view::npos) return {};
    ptx.remove_prefix(end + closer.size());
  }
}

}  // namespace

std::string ptx_version(std::string_view ptx) {
  constexpr std::string_view kDirective = ".version";
  ptx = after_blanks_and_comments(ptx);
  if (ptx.starts_with(kDirective)) {
    ptx = after_blanks_and_comments(ptx.substr(kDirective.size()));
    const std::string_view number = ptx.substr(0, ptx.find_first_not_of("0123456789."));
    if (std::count(number.begin(), number.end(), '.') == 1 && number.front() != '.' &&
        number.back() != '.')
      return std::string(number);
  }
  throw Error(Errc::invalid_argument, "ptx",
              "this is not PTX: it does not begin with a directive such as `.version 9.0`");
}

int min_cuda_version(std::string_view ptx_version) {
  if (ptx_version.size() == 3 && ptx_version[1] == '.') {
    const auto major = static_cast<std::size_t>(ptx_version[0] - '1');
    const auto minor = static_cast<std::size_t>(ptx_version[2] - '0');
    if (major < kCudaForPtx.size() && minor < kCudaForPtx[major].size() &&
        kCudaForPtx[major][minor] != 0)
      return kCudaForPtx[major][minor];
  }
  throw Error(
      Errc::invalid_argument, std::string(ptx_version),
      detail::text("{} is not a PTX version that this release knows", detail::quote(ptx_version)));
}

}  // namespace vramp
