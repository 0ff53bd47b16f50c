#include "vramp/resource.hpp"

#include "memory/installer.hpp"

namespace vramp {

Resource::~Resource() = default;

std::shared_ptr<Resource> current_resource(Device& device) {
  return detail::Installer::of(device).current();
}

std::shared_ptr<Resource> set_current_resource(Device& device, std::shared_ptr<Resource> resource) {
  return detail::Installer::of(device).replace_current(std::move(resource));
}

}  // namespace vramp
