// The virtual memory API, and pinning.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <string>
#include <utility>

#include "doubles/fake_state.hpp"

namespace fake_cuda {
namespace {

CUdeviceptr reserve(std::size_t bytes) {
  static CUdeviceptr next = kFirstAddress;  // None is given twice.
  state().reservations[next] = bytes;
  return std::exchange(next, next + bytes + kGranularity - (bytes % kGranularity));
}

std::string label_of(int gpu) { return "fake-gpu-" + std::to_string(gpu); }

CUmemGenericAllocationHandle add_handle(std::shared_ptr<Memory> memory) {
  // As with the real driver, values are used again; here, only some.
  static CUmemGenericAllocationHandle last = 0;
  do {
    last = (last % (state().handles.size() + 3)) + 1;
  } while (state().handles.contains(last));
  state().handles.emplace(last, std::move(memory));
  return last;
}

const std::shared_ptr<Memory>& memory_of(CUmemGenericAllocationHandle handle) {
  require(state().handles.contains(handle), "the handle is live");
  return state().handles.find(handle)->second;
}

bool is_mapped_within(CUdeviceptr address, std::size_t bytes) {
  const auto after = state().mappings.lower_bound(address + bytes);
  if (after == state().mappings.begin()) return false;
  return std::prev(after)->first + std::prev(after)->second.memory->bytes > address;
}

/// Calls `visit` with the start of each mapping in a range that they must tile.
template <class Visit>
void visit_whole_mappings(CUdeviceptr address, std::size_t bytes, Visit visit) {
  for (const CUdeviceptr end = address + bytes; address != end;) {
    const auto found = state().mappings.find(address);
    require(found != state().mappings.end() && found->second.memory->bytes <= end - address,
            "the range is whole mappings");
    address += found->second.memory->bytes;
    visit(found->first);
  }
}

/// With an `fd` of -1 the CPU can no longer touch those addresses.
void show_to_cpu(CUdeviceptr start, std::size_t bytes, int fd) {
  require(
      mmap(reinterpret_cast<void*>(start), bytes, fd >= 0 ? PROT_READ | PROT_WRITE : PROT_NONE,
           MAP_FIXED | (fd >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS), fd, 0) != MAP_FAILED,
      "host memory is mapped at addresses that the CPU has");
}

bool grant_access(CUdeviceptr start, const CUmemAccessDesc& wanted) {
  Mapping& mapping = state().mappings[start];
  if (wanted.location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    if (mapping.memory->is_on_host) show_to_cpu(start, mapping.memory->bytes, mapping.memory->fd);
    return mapping.memory->is_on_host;
  }
  const int gpu = gpu_of(wanted.location.id);
  if (gpu != mapping.memory->gpu && !mapping.memory->is_on_host && !can_be_peers()) return false;
  mapping.access = wanted.flags;
  mapping.open_to.insert(gpu);
  return true;
}

}  // namespace

std::size_t capacity() {
  const char* mebibytes = std::getenv("FAKE_CUDA_MEMORY_MIB");
  return std::stoul(mebibytes != nullptr ? mebibytes : "1024") << 20U;
}

std::size_t free_bytes(int gpu) {
  const std::size_t own = capacity() - std::min(capacity(), state().used_by_gpu[gpu]);
  return gpu == 0 ? std::min(own, free_beside_others()) : own;
}

CUdeviceptr map_new_memory(std::size_t bytes) {
  if (bytes > free_bytes(current_gpu())) return 0;
  const int fd = memfd_create("fake-pool", MFD_CLOEXEC);
  require(fd >= 0 && ftruncate(fd, static_cast<off_t>(bytes)) == 0,
          "the fake has descriptors left");
  return map_file(fd, bytes);
}

CUdeviceptr map_file(int fd, std::size_t bytes) {
  const CUdeviceptr address = reserve(bytes);
  state().mappings[address] = {std::make_shared<Memory>(fd, bytes, current_gpu()),
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return address;
}

Memory::Memory(int descriptor, std::size_t size, int owner)
    : fd(descriptor),
      bytes(size),
      gpu(owner),
      shadow(static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0))) {
  require(shadow != MAP_FAILED, "the descriptor is of memory");
  state().used_by_gpu[gpu] += bytes;
  publish_own_memory();
}

void Memory::set_trait(const char* name) {
  if (trait == nullptr) state().traits.insert(trait = name);
  publish_own_memory();
}

Memory::~Memory() {
  state().used_by_gpu[gpu] -= bytes;
  if (trait != nullptr) state().traits.extract(trait);
  publish_own_memory();
  munmap(shadow, bytes);
  close(fd);
}

const std::pair<const CUdeviceptr, Mapping>* mapping_around(CUdeviceptr address) {
  return is_mapped_within(address, 1) ? &*std::prev(state().mappings.upper_bound(address))
                                      : nullptr;
}

void visit_device_range(CUdeviceptr address, std::size_t bytes, CUmemAccess_flags access,
                        const std::function<void(char*, std::size_t, std::size_t)>& visit) {
  for (std::size_t done = 0; done < bytes;) {
    require(is_mapped_within(address + done, 1), "work touches only memory that is still mapped");
    const auto& [start, mapping] = *std::prev(state().mappings.upper_bound(address + done));
    require((mapping.access & access) == access, "work has the access that it needs");
    const std::size_t offset = address + done - start;
    const std::size_t count = std::min(bytes - done, mapping.memory->bytes - offset);
    visit(mapping.memory->shadow + offset, done, count);
    done += count;
  }
}

}  // namespace fake_cuda

using namespace fake_cuda;

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return call(Needs::context, [&] {
    *free = free_bytes(current_gpu());
    *total = capacity();
    return CUDA_SUCCESS;
  });
}

CUresult cuMemGetAllocationGranularity(size_t* granularity,
                                       const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  *granularity = kGranularity;
  return call(Needs::start, [] { return CUDA_SUCCESS; });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t /*alignment*/,
                             CUdeviceptr hint, unsigned long long /*flags*/) {
  return call(Needs::context, [&] {
    require(bytes > 0 && bytes % kGranularity == 0, "a reservation is granular");
    // A hint must be of addresses that the caller has set aside. Only those can hold host memory.
    *address = hint != 0 ? state().reservations.emplace(hint, bytes).first->first : reserve(bytes);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  return call(Needs::context_and_never_fails, [&] {
    const auto freed = state().reservations.extract(address);
    require(freed && freed.mapped() == bytes, "a whole reservation is freed");
    require(!is_mapped_within(address, bytes), "a reservation is unmapped before it is freed");
    return CUDA_SUCCESS;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  return call(Needs::context, [&] {
    require(bytes > 0 && bytes % kGranularity == 0, "memory is granular");
    require_allowed_beside_captures();
    const int gpu = state().visible.at(static_cast<std::size_t>(properties->location.id));
    if (bytes > free_bytes(gpu)) return CUDA_ERROR_OUT_OF_MEMORY;
    const bool is_on_host = properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE;
    const int fd = memfd_create((label_of(gpu) + (is_on_host ? "-host" : "")).c_str(), MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, static_cast<off_t>(bytes)) != 0) return CUDA_ERROR_OPERATING_SYSTEM;
    auto memory = std::make_shared<Memory>(fd, bytes, gpu);
    // New memory is not promised to be zero.
    for (std::size_t at = kGranularity - 1; at < std::min(bytes, 64 * kGranularity);
         at += kGranularity)
      memory->shadow[at] = '?';
    memory->is_virtual = true;
    memory->properties = *properties;
    memory->is_on_host = is_on_host;
    if (is_on_host) memory->set_trait("imported");
    memory->exportable =
        properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    *handle = add_handle(std::move(memory));
    return CUDA_SUCCESS;
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call(Needs::context_and_never_fails, [&] {
    require(!state().handles.extract(handle).empty(), "a handle is released once");
    return CUDA_SUCCESS;
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  return call(Needs::context, [&] {
    const auto& memory =
        std::prev(state().mappings.upper_bound(reinterpret_cast<CUdeviceptr>(address)))
            ->second.memory;
    const auto known = std::find_if(state().handles.begin(), state().handles.end(),
                                    [&](const auto& entry) { return entry.second == memory; });
    *handle = known != state().handles.end() ? state().handles.emplace(known->first, memory)->first
                                             : add_handle(memory);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*type*/,
                                      unsigned long long /*flags*/) {
  return call(Needs::context, [&] {
    require(memory_of(handle)->exportable, "only memory created here as shareable is exported");
    memory_of(handle)->set_trait("imported");
    // As with the real driver, each export is an open file of its own.
    const auto path = "/proc/self/fd/" + std::to_string(memory_of(handle)->fd);
    *static_cast<int*>(out) = open(path.c_str(), O_RDWR | O_CLOEXEC);
    return *static_cast<int*>(out) >= 0 ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType /*type*/) {
  return call(Needs::context, [&] {
    const auto path =
        "/proc/self/fd/" + std::to_string(reinterpret_cast<std::intptr_t>(descriptor));
    const std::string label = std::filesystem::read_symlink(path);
    const auto gpu = std::ranges::find_if(
        state().visible, [&](int one) { return label.find(label_of(one)) != std::string::npos; });
    if (gpu == state().visible.end()) return CUDA_ERROR_INVALID_DEVICE;
    const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (fd < 0) return CUDA_ERROR_OPERATING_SYSTEM;
    *handle = add_handle(std::make_shared<Memory>(fd, std::filesystem::file_size(path), *gpu));
    memory_of(*handle)->is_virtual = true;
    memory_of(*handle)->is_on_host = label.find("-host") != std::string::npos;
    memory_of(*handle)->set_trait("imported");
    return CUDA_SUCCESS;
  });
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  return call(Needs::context, [&] {
    require(offset == 0 && bytes == memory_of(handle)->bytes, "memory is mapped whole");
    require(address % kGranularity == 0, "a mapping is aligned");
    const auto after = state().reservations.upper_bound(address);
    require(after != state().reservations.begin() &&
                address + bytes <= std::prev(after)->first + std::prev(after)->second,
            "a mapping lies in a reservation");
    require(!is_mapped_within(address, bytes), "mappings do not overlap");
    state().mappings[address].memory = memory_of(handle);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  return call(Needs::context_and_never_fails, [&] {
    visit_whole_mappings(address, bytes, [](CUdeviceptr start) {
      const auto entry = state().mappings.extract(start);
      if (start < kFirstAddress) show_to_cpu(start, entry.mapped().memory->bytes, -1);
    });
    return CUDA_SUCCESS;
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* wanted,
                        size_t count) {
  return call(Needs::context, [&] {
    bool is_granted = true;
    visit_whole_mappings(address, bytes, [&](CUdeviceptr start) {
      for (const CUmemAccessDesc& one : std::span(wanted, count))
        is_granted = grant_access(start, one) && is_granted;
    });
    return is_granted ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
  });
}

CUresult cuMemGetAccess(unsigned long long* flags, const CUmemLocation* location,
                        CUdeviceptr address) {
  return call(Needs::context, [&] {
    const Mapping& mapping = mapping_around(address)->second;
    *flags = mapping.open_to.contains(gpu_of(location->id)) ? mapping.access : 0;
    return CUDA_SUCCESS;
  });
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle* handle,
                           const CUmulticastObjectProp* /*properties*/) {
  return call(Needs::context, [&] {
    *handle = add_handle(
        std::make_shared<Memory>(memfd_create("fake-multicast", MFD_CLOEXEC), 4096, current_gpu()));
    memory_of(*handle)->set_trait("imported");
    return CUDA_SUCCESS;
  });
}

// These two only check the handles that they are given.
CUresult cuMemMapArrayAsync(CUarrayMapInfo* list, unsigned count, CUstream /*stream*/) {
  return call(Needs::context, [&] {
    for (unsigned i = 0; i < count; ++i) memory_of(list[i].memHandle.memHandle);
    return CUDA_SUCCESS;
  });
}

extern "C" CUresult bind_multicast(
    CUmemGenericAllocationHandle object, CUdevice device, size_t offset,
    CUmemGenericAllocationHandle memory) asm("cuMulticastBindMem_v2");

CUresult bind_multicast(CUmemGenericAllocationHandle /*object*/, CUdevice /*device*/,
                        size_t /*offset*/, CUmemGenericAllocationHandle memory) {
  return call(Needs::context, [&] {
    memory_of(memory);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostRegister(void* memory, size_t bytes, unsigned flags) {
  return call(Needs::context, [&] {
    constexpr int kPopulateForWriting = 23;
    auto* const page = static_cast<char*>(memory) - (reinterpret_cast<CUdeviceptr>(memory) % 4096);
    if ((flags & CU_MEMHOSTREGISTER_READ_ONLY) == 0 && madvise(page, 1, kPopulateForWriting) != 0 &&
        madvise(page, 0, kPopulateForWriting) == 0)
      return CUDA_ERROR_INVALID_VALUE;  // The memory is read-only.
    require(state().pinned.emplace(static_cast<char*>(memory), bytes).second,
            "memory is pinned once");
    state().pinned_by[static_cast<char*>(memory)] = current_gpu();
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostUnregister(void* memory) {
  return call(Needs::context_and_never_fails, [&] {
    require(state().pinned.erase(static_cast<char*>(memory)) == 1,
            "only pinned memory is unpinned");
    return CUDA_SUCCESS;
  });
}
