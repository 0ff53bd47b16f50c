// The current resource, and resources written in C.

#include "base/text.hpp"
#include "c/boundary.hpp"
#include "vramp/error.hpp"
#include "vramp/resource.hpp"

using namespace vramp;
using namespace vramp::c;

struct vramp_resource {  // NOLINT(readability-identifier-naming): C's name.
  std::shared_ptr<Resource> shared;
};

namespace {

std::error_code code_of(vramp_status status) {
  if (status == VRAMP_SYSTEM_ERROR) return {errno != 0 ? errno : EIO, std::generic_category()};
  return status == VRAMP_OK ? std::error_code() : make_error_code(static_cast<Errc>(status));
}

class ResourceInC final : public Resource {
 public:
  ResourceInC(const vramp_resource_functions& functions, void* user)
      : functions_(functions), user_(user) {}
  ResourceInC(const ResourceInC&) = delete;
  ResourceInC& operator=(const ResourceInC&) = delete;
  ~ResourceInC() override {
    if (functions_.destroy != nullptr) functions_.destroy(user_);
  }

  void* allocate(std::size_t bytes, StreamView stream) override {
    const vramp_stream named{std::nullopt, stream};
    void* address = nullptr;
    const auto code =
        code_of(functions_.allocate(user_, bytes, stream.empty() ? nullptr : &named, &address));
    if (!code) return address;
    const auto cause = detail::text("the program's resource cannot allocate {}: {}",
                                    detail::human_bytes(bytes), code.message());
    if (code == Errc::out_of_memory) throw OutOfMemory("", bytes, 0, Limit::device, cause, {});
    throw Error(code, "", cause);
  }

  std::error_code deallocate(void* address, std::size_t bytes,
                             StreamView stream) noexcept override {
    const vramp_stream named{std::nullopt, stream};
    return code_of(functions_.deallocate(user_, address, bytes, stream.empty() ? nullptr : &named));
  }

  Handover hand_over() override {
    const vramp_handover answer =
        functions_.hand_over != nullptr ? functions_.hand_over(user_) : VRAMP_HANDOVER_GRANTED;
    if (answer == VRAMP_HANDOVER_GRANTED) return Handover::granted;
    return answer == VRAMP_HANDOVER_NEVER ? Handover::never : Handover::not_now;
  }

 private:
  vramp_resource_functions functions_;
  void* user_;
};

}  // namespace

vramp_status vramp_resource_create(const vramp_resource_functions* functions, void* user,
                                   vramp_resource** resource) {
  return guarded([&] {
    vramp_resource*& result = required(resource, "resource");
    if (required(functions, "functions").allocate == nullptr) refuse_null("allocate");
    if (functions->deallocate == nullptr) refuse_null("deallocate");
    result = new vramp_resource{std::make_shared<ResourceInC>(*functions, user)};
  });
}

vramp_status vramp_resource_allocate(vramp_resource* resource, size_t bytes,
                                     const vramp_stream* stream, void** address) {
  return guarded([&] {
    void*& result = required(address, "address") = nullptr;
    result = required(resource, "resource").shared->allocate(bytes, view_of(stream));
  });
}

vramp_status vramp_resource_deallocate(vramp_resource* resource, void* address, size_t bytes,
                                       const vramp_stream* stream) {
  return guarded([&] {
    require_freed(
        required(resource, "resource").shared->deallocate(address, bytes, view_of(stream)),
        address);
  });
}

void vramp_resource_release(vramp_resource* resource) { delete resource; }

vramp_status vramp_current_resource(vramp_device* device, vramp_resource** resource) {
  return guarded([&] {
    vramp_resource*& result = required(resource, "resource");
    result = new vramp_resource{current_resource(device_of(device))};
  });
}

vramp_status vramp_set_current_resource(vramp_device* device, vramp_resource* resource,
                                        vramp_resource** previous) {
  return guarded([&] {
    auto before = std::make_unique<vramp_resource>();
    before->shared =
        set_current_resource(device_of(device), resource != nullptr ? resource->shared : nullptr);
    if (previous != nullptr) *previous = before.release();
  });
}
