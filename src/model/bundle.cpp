#include "vramp/bundle.hpp"

#include <array>

#include "base/text.hpp"
#include "device/backend.hpp"
#include "model/bundle_contents.hpp"
#include "model/loader.hpp"
#include "transfer/pipeline.hpp"
#include "vramp/error.hpp"

namespace vramp {

Tensor::Tensor(std::shared_ptr<const detail::BundleContents> contents, std::size_t index) noexcept
    : contents_(std::move(contents)), index_(index) {}

const std::string& Tensor::name() const noexcept { return contents_->manifest[index_].name; }
DType Tensor::dtype() const noexcept { return contents_->manifest[index_].dtype; }
std::span<const std::int64_t> Tensor::shape() const noexcept {
  return contents_->manifest[index_].shape;
}
std::size_t Tensor::bytes() const noexcept { return contents_->manifest[index_].bytes; }
Device& Tensor::device() const noexcept { return contents_->region.device(); }
bool Tensor::read_only() const noexcept { return contents_->lease != nullptr; }

void* Tensor::data() const noexcept {
  return contents_->region.data() + contents_->manifest[index_].offset;
}

void Tensor::copy_to_host(std::span<std::byte> target, std::size_t offset,
                          const Deadline& deadline) const {
  if (offset > bytes() || target.size() > bytes() - offset) {
    throw Error(Errc::invalid_argument, name(),
                detail::text("cannot copy {} bytes from offset {} of tensor {}, which has {}",
                             target.size(), offset, detail::quote(name()), bytes()));
  }
  const std::array range{
      detail::CopyRange{{static_cast<std::byte*>(data()) + offset, target.size()}}};
  detail::PlainBytes host(target);
  detail::Pipeline::of(device()).copy(detail::Direction::download, host, range,
                                      {.deadline = deadline});
}

Bundle::Bundle(std::shared_ptr<const detail::BundleContents> contents) noexcept
    : contents_(std::move(contents)) {}

Device& Bundle::device() const noexcept { return contents_->region.device(); }

std::vector<Tensor> Bundle::tensors() const {
  std::vector<Tensor> all;
  all.reserve(contents_->manifest.size());
  for (std::size_t i = 0; i < contents_->manifest.size(); ++i) all.push_back({contents_, i});
  return all;
}

Tensor Bundle::at(std::string_view name) const {
  detail::require_own(device());
  std::call_once(contents_->indexed, [&] {
    for (std::size_t i = 0; i < contents_->manifest.size(); ++i) {
      contents_->by_name.emplace(contents_->manifest[i].name, i);
    }
  });
  const auto found = contents_->by_name.find(name);
  if (found != contents_->by_name.end()) return {contents_, found->second};
  throw Error(Errc::not_found, std::string(name),
              detail::text("the bundle has no tensor named {}", detail::quote(name)),
              "`vramp inspect` lists a model's tensors.");
}

Bundle load_file(const std::filesystem::path& path, Device& device, const LoadOptions& options) {
  return detail::naming_the_model(path, [&] {
    auto checkpoint = detail::OpenCheckpoint::open(path);
    Region region = Region::create(device, detail::region_bytes_for(checkpoint.info));
    auto manifest = detail::read_tensors(std::move(checkpoint), region, options);
    return Bundle(std::make_shared<detail::BundleContents>(std::move(region), std::move(manifest)));
  });
}

}  // namespace vramp
