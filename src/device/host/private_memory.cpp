#include "device/host/private_memory.hpp"

#include <sys/mman.h>

#include "base/newer_linux.hpp"
#include "base/system_error.hpp"

namespace vramp::detail {

class PrivateMemories::Piece final : public BackendMemory {
 public:
  explicit Piece(PrivateMemories& all) : all_(all) {}

  ~Piece() override {
    if (guard_.inherited()) return;
    const MutexLock lock(all_.mutex_);
    all_.mapped_.erase(mapped_at_);
    if (!aside_.empty()) munmap(aside_.data(), aside_.size());
  }

  void map_at(std::span<std::byte> range) override {
    const MutexLock lock(all_.mutex_);
    if (lost_ != 0) throw system_error(lost_, "keep unmapped memory on", "host");
    if (mapped_at_ != nullptr) {
      throw Error(Errc::invalid_argument, "host",
                  "only shareable memory can be mapped twice at once");
    }
    // The first time there are no pages yet, and the reserved addresses will do as they are.
    if (!aside_.empty() && mremap(aside_.data(), range.size(), range.size(),
                                  MREMAP_MAYMOVE | MREMAP_FIXED, range.data()) == MAP_FAILED) {
      throw system_error(errno, "map memory on", "host");
    }
    aside_ = {};
    madvise(range.data(), range.size(), MADV_HUGEPAGE);
    all_.mapped_[mapped_at_ = range.data()] = this;
  }

  Descriptor export_descriptor() override {
    throw system_error(EINVAL, "export private memory on", "host");
  }

  void move_aside(std::span<std::byte> range) noexcept {
    mapped_at_ = nullptr;
    // DONTUNMAP keeps the addresses reserved.
    void* moved = mremap(range.data(), range.size(), range.size(),
                         MREMAP_MAYMOVE | kMremapDontUnmap, nullptr);
    if (moved == MAP_FAILED) {
      lost_ = errno;
    } else {
      aside_ = {static_cast<std::byte*>(moved), range.size()};
    }
  }

 private:
  PrivateMemories& all_;
  ForkGuard guard_;
  std::byte* mapped_at_ = nullptr;
  std::span<std::byte> aside_;
  int lost_ = 0;  // An errno.
};

std::unique_ptr<BackendMemory> PrivateMemories::create() { return std::make_unique<Piece>(*this); }

void PrivateMemories::rescue(std::span<std::byte> range) noexcept {
  const MutexLock lock(mutex_);
  if (const auto entry = mapped_.extract(range.data())) entry.mapped()->move_aside(range);
}

}  // namespace vramp::detail
