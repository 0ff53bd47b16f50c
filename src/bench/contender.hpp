#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

// An allocator in `vramp bench alloc`. A peer's library includes this header, is built with the
// same compiler, and defines vramp_bench_peers.

namespace vramp::detail {

/// On one stream. Both throw if they fail.
class Contender {
 public:
  Contender() = default;
  Contender(const Contender&) = delete;
  Contender& operator=(const Contender&) = delete;
  virtual ~Contender() = default;

  virtual void* allocate(std::size_t bytes) = 0;
  virtual void free(void* address, std::size_t bytes) = 0;
};

struct Peer {
  std::string name;

  /// `stream` is a CUstream of the GPU `ordinal`, and `bytes` is ample for the workload.
  std::function<std::unique_ptr<Contender>(int ordinal, void* stream, std::size_t bytes)> make;
};

}  // namespace vramp::detail

extern "C" void vramp_bench_peers(std::vector<vramp::detail::Peer>& peers);
