#include "vramp/bundle.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "device/backend.hpp"
#include "memory/allocator.hpp"
#include "model/tensor_memory.hpp"
#include "transfer/pipeline.hpp"
#include "vramp/error.hpp"

namespace vramp {

namespace {

const detail::Placement& placement(const detail::TensorMemory& memory, std::size_t index) {
  return memory.table->manifest[index];
}

}  // namespace

Tensor::Tensor(std::shared_ptr<const detail::TensorMemory> memory, std::size_t index) noexcept
    : memory_(std::move(memory)), index_(index) {}

const std::string& Tensor::name() const noexcept { return placement(*memory_, index_).name; }
DType Tensor::dtype() const noexcept { return placement(*memory_, index_).dtype; }
std::span<const std::int64_t> Tensor::shape() const noexcept {
  return placement(*memory_, index_).shape;
}
std::size_t Tensor::bytes() const noexcept { return placement(*memory_, index_).bytes; }
Device& Tensor::device() const noexcept { return memory_->table->device; }
bool Tensor::read_only() const noexcept { return memory_->read_only(); }
void* Tensor::data() const noexcept {
  return memory_->table->base + placement(*memory_, index_).offset;
}

void Tensor::copy_to_host(std::span<std::byte> target, std::size_t offset,
                          const Deadline& deadline) const {
  if (offset > bytes() || target.size() > bytes() - offset) {
    throw Error(Errc::invalid_argument, name(),
                detail::text("cannot copy {} bytes from offset {} of tensor {}, which has {}",
                             target.size(), offset, detail::quote(name()), bytes()));
  }
  const detail::Allocator::KeptAwake awake(Manager::of(device()).allocator(), memory_->table->tag);
  const std::array range{
      detail::CopyRange{{static_cast<std::byte*>(data()) + offset, target.size()}}};
  detail::PlainBytes host(target);
  detail::Pipeline::of(device()).copy(detail::Direction::download, host, range,
                                      {.deadline = deadline});
}

Bundle::Bundle(std::vector<std::shared_ptr<const detail::TensorMemory>> runs) noexcept
    : runs_(std::move(runs)) {}

Device& Bundle::device() const noexcept { return runs_.front()->table->device; }

std::vector<Tensor> Bundle::tensors() const {
  std::vector<Tensor> all;
  all.reserve(runs_.back()->end);
  for (const auto& run : runs_) {
    while (all.size() < run->end) all.push_back({run, all.size()});
  }
  return all;
}

Tensor Bundle::at(std::string_view name) const {
  detail::require_own(device());
  const detail::TensorTable& table = *runs_.front()->table;
  std::call_once(table.indexed, [&] {
    for (std::size_t i = 0; i < table.manifest.size(); ++i)
      table.by_name.emplace(table.manifest[i].name, i);
  });
  if (const auto found = table.by_name.find(name); found != table.by_name.end()) {
    const auto ends_before = [&](const auto& run) { return run->end <= found->second; };
    return {*std::partition_point(runs_.begin(), runs_.end(), ends_before), found->second};
  }
  throw Error(Errc::not_found, std::string(name),
              detail::text("the bundle has no tensor named {}", detail::quote(name)),
              "`vramp inspect` lists a model's tensors.");
}

}  // namespace vramp
