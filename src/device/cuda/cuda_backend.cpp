#include "device/cuda/cuda_backend.hpp"

#include <fcntl.h>

#include <array>
#include <set>

#include "base/log.hpp"
#include "base/mutex.hpp"
#include "base/text.hpp"
#include "device/cuda/cuda_pool.hpp"
#include "device/cuda/cuda_stream.hpp"
#include "device/cuda/driver.hpp"
#include "device/gate.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

constexpr auto kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

class CudaPiece final : public BackendMemory {
 public:
  CudaPiece(Context& context, CUmemGenericAllocationHandle handle)
      : context_(context), handle_(handle) {}
  ~CudaPiece() override { context_.release(&Driver::cuMemRelease, handle_); }

  void map_at(std::span<std::byte> range) override { map_by_handle(context_, range, handle_); }

  Descriptor export_descriptor() override { return export_by_handle(context_, handle_); }

 private:
  Context& context_;
  CUmemGenericAllocationHandle handle_;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Driver& driver, CUdevice device, const DeviceIdentity& identity)
      : Backend(identity),
        context_(driver, device, identity.name),
        properties_(find_properties()) {}

  [[nodiscard]] Context& context() noexcept { return context_; }
  [[nodiscard]] const CUmemAllocationProp& properties() const noexcept { return properties_; }
  [[nodiscard]] bool host_addressable() const noexcept override { return false; }

  std::size_t granularity() override {
    if (granularity_ == 0) granularity_ = query_granularity();
    return granularity_;
  }

  MemoryInfo memory() override {
    std::size_t free = 0;
    std::size_t total = 0;
    context_.call("ask for free memory", &Driver::cuMemGetInfo, &free, &total);
    return {.free = free, .total = total};
  }

  std::span<std::byte> reserve(std::size_t bytes) override {
    CUdeviceptr address = 0;
    context_.call("reserve addresses", &Driver::cuMemAddressReserve, &address, bytes, 0U, 0U, 0U);
    return {reinterpret_cast<std::byte*>(address), bytes};
  }

  void unreserve(std::span<std::byte> range) noexcept override {
    context_.release(&Driver::cuMemAddressFree, device_pointer(range.data()), range.size());
  }

  void set_access(std::span<std::byte> range, Access access) override {
    check_room(open_to(identity().ordinal, range, access), range.size(), "make memory accessible");
    for (const int peer : peers()) {
      // The memory is still good for its own GPU, and copies to the peer can go through the host.
      if (const CUresult result = open_to(peer, range, access); result != CUDA_SUCCESS)
        log(text("cuda:{} cannot reach memory on {}: {}", peer, identity().name, describe(result)));
    }
  }

  void add_peer(int ordinal) {
    const MutexLock lock(peers_mutex_);
    peers_.insert(ordinal);
  }

  std::set<int> peers() {
    const MutexLock lock(peers_mutex_);
    return peers_;
  }

  void unmap(std::span<std::byte> range) noexcept override {
    context_.release(&Driver::cuMemUnmap, device_pointer(range.data()), range.size());
  }

  std::unique_ptr<BackendMemory> create_memory(std::size_t bytes, Sharing /*sharing*/) override {
    CUmemGenericAllocationHandle handle = 0;
    check_room(context_.attempt(&Driver::cuMemCreate, &handle, bytes, &properties_, 0U), bytes,
               "allocate memory");
    return std::make_unique<CudaPiece>(context_, handle);
  }

  std::unique_ptr<BackendMemory> import_memory(int fd, std::size_t /*bytes*/) override {
    return std::make_unique<CudaPiece>(context_, import_as_handle(context_, fd));
  }

  void pin(std::span<std::byte> memory, Access access) override {
    if (access == Access::read_write) {
      context_.pin(memory);
      return;
    }
    // Only the worker does this, and its context is never reset.
    context_.call("pin host memory", &Driver::cuMemHostRegister, memory.data(), memory.size(),
                  unsigned{CU_MEMHOSTREGISTER_READ_ONLY});
  }

  void unpin(std::span<std::byte> memory) noexcept override { context_.unpin(memory); }

  std::unique_ptr<BackendStream> create_stream() override { return make_cuda_stream(context_); }
  std::unique_ptr<BackendEvent> create_event() override { return make_cuda_event(context_); }

  std::unique_ptr<NativeStream> borrow_stream(void* handle) override {
    return borrow_cuda_stream(context_, static_cast<CUstream>(handle));
  }

  std::optional<std::uint64_t> try_stream_id(void* handle) override {
    auto* const stream = static_cast<CUstream>(handle);
    CUstreamCaptureStatus status{};
    unsigned long long id = 0;
    if (context_.attempt_quickly(&Driver::cuStreamIsCapturing, stream, &status) != CUDA_SUCCESS ||
        status != CU_STREAM_CAPTURE_STATUS_NONE ||
        context_.attempt_quickly(&Driver::cuStreamGetId, stream, &id) != CUDA_SUCCESS)
      return std::nullopt;
    return id;
  }

  bool try_record(void* handle, BackendEvent& event) override {
    return context_.attempt_quickly(&Driver::cuEventRecord,
                                    static_cast<CUevent>(event.native_handle()),
                                    static_cast<CUstream>(handle)) == CUDA_SUCCESS;
  }

  std::unique_ptr<BackendPool> create_pool(std::uint64_t release_threshold) override {
    return make_cuda_pool(context_, location(), release_threshold);
  }

  std::unique_ptr<PlainDriverPool> create_plain_pool() {
    return make_plain_pool(context_, location());
  }

  void when_graph_is_gone(const Capture& capture, std::function<void()> notify) override {
    tie_to_graph(context_, static_cast<CUgraph>(capture.graph), std::move(notify));
  }

  bool drain() noexcept override { return context_.release(&Driver::cuCtxSynchronize); }

 private:
  [[nodiscard]] CUmemLocation location() const {
    CUmemLocation here{};
    here.type = CU_MEM_LOCATION_TYPE_DEVICE;
    here.id = identity().ordinal;
    return here;
  }

  [[nodiscard]] bool has_feature(CUdevice_attribute attribute) const {
    int value = 0;
    context_.driver().cuDeviceGetAttribute(&value, attribute, context_.device());
    return value != 0;
  }

  /// Memory from cudaMalloc can be given to another process, a network card or the decompression
  /// engine at any time. Virtual memory can only if it was made so, which costs nothing.
  [[nodiscard]] CUmemAllocationProp find_properties() const {
    CUmemAllocationProp wanted{};
    wanted.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    wanted.location = location();
    if (has_feature(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED))
      wanted.requestedHandleTypes = kByDescriptor;
    if (has_feature(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED))
      wanted.allocFlags.gpuDirectRDMACapable = 1;
    if (has_feature(CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK))
      wanted.allocFlags.usage = CU_MEM_CREATE_USAGE_HW_DECOMPRESS;
    return wanted;
  }

  CUresult open_to(int ordinal, std::span<std::byte> range, Access access) {
    CUmemAccessDesc wanted{.location = location(),
                           .flags = access == Access::read ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                                           : CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    wanted.location.id = ordinal;
    return context_.attempt(&Driver::cuMemSetAccess, device_pointer(range.data()), range.size(),
                            &wanted, 1U);
  }

  std::size_t query_granularity() {
    int supported = 0;
    context_.call("ask for features", &Driver::cuDeviceGetAttribute, &supported,
                  CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, context_.device());
    if (supported == 0) {
      throw Error(Errc::no_device, identity().name,
                  text("{} ({}) lacks CUDA's virtual memory management, which vramp needs",
                       identity().name, identity().model));
    }
    std::size_t granularity = 0;
    context_.call("ask for the granularity", &Driver::cuMemGetAllocationGranularity, &granularity,
                  &properties_, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    return granularity;
  }

  void check_room(CUresult result, std::size_t bytes, std::string_view action) {
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
      throw OutOfMemory(identity().name, bytes, memory().free);
    context_.check(result, action);
  }

  Context context_;
  CUmemAllocationProp properties_;
  std::atomic<std::size_t> granularity_{0};
  Mutex peers_mutex_;
  // The other GPUs that may reach this one's memory.
  std::set<int> peers_ GUARDED_BY(peers_mutex_);
};

/// As nvidia-smi prints it.
std::string format_uuid(const CUuuid& uuid) {
  std::string formatted = "GPU";
  for (std::size_t i = 0; i < sizeof uuid.bytes; ++i) {
    const bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    formatted +=
        text("{}{:02x}", starts_group ? "-" : "", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return formatted;
}

}  // namespace

CudaSurvey survey_cuda() {
  CudaSurvey survey;
  const auto started = Driver::start();
  if (const auto* missing = std::get_if<NoGpu>(&started)) {
    survey.absence = *missing;
    return survey;
  }
  const auto& driver = std::get<Driver>(started);
  const auto check = [&](CUresult result) {
    if (result == CUDA_SUCCESS) return;
    throw Error(Errc::device_failure, "cuda", text("cannot list GPUs: {}", describe(result)));
  };
  int count = 0;
  check(driver.cuDriverGetVersion(&survey.driver_version));
  check(driver.cuDeviceGetCount(&count));
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    CUuuid uuid{};
    std::array<char, 256> model{};
    check(driver.cuDeviceGet(&device, ordinal));
    check(driver.cuDeviceGetUuid(&uuid, device));
    check(driver.cuDeviceGetName(model.data(), model.size() - 1, device));
    survey.backends.push_back(std::make_unique<CudaBackend>(
        driver, device,
        DeviceIdentity{DeviceKind::cuda, ordinal, text("cuda:{}", ordinal), format_uuid(uuid),
                       model.data()}));
    // Enabling peer access does not open virtual memory, and only `vramp run` sees a program do
    // it. So elsewhere the memory is open from the start to each GPU that could be a peer.
    for (int peer = 0; peer < count && !gate_covers_program(); ++peer) {
      int is_possible = 0;
      if (peer != ordinal) driver.cuDeviceCanAccessPeer(&is_possible, peer, device);
      if (is_possible != 0) add_peer(*survey.backends.back(), peer);
    }
  }
  return survey;
}

std::unique_ptr<PlainDriverPool> PlainDriverPool::create(Device& device) {
  if (device.kind() == DeviceKind::cuda)
    return static_cast<CudaBackend&>(device.backend()).create_plain_pool();
  throw Error(Errc::invalid_argument, device.name(), "only a GPU has a driver's pool");
}

Context& context_of(Backend& gpu) { return static_cast<CudaBackend&>(gpu).context(); }

const CUmemAllocationProp& allocation_properties(Backend& gpu) {
  return static_cast<CudaBackend&>(gpu).properties();
}

void map_by_handle(Context& context, std::span<std::byte> range,
                   CUmemGenericAllocationHandle handle) {
  context.call("map memory", &Driver::cuMemMap, device_pointer(range.data()), range.size(), 0U,
               handle, 0U);
}

Descriptor export_by_handle(Context& context, CUmemGenericAllocationHandle handle) {
  int fd = -1;
  context.call("export memory", &Driver::cuMemExportToShareableHandle, &fd, handle, kByDescriptor,
               0U);
  fcntl(fd, F_SETFD, FD_CLOEXEC);  // The driver sets it today, but does not promise to.
  return Descriptor(fd);
}

CUmemGenericAllocationHandle import_as_handle(Context& context, int fd) {
  CUmemGenericAllocationHandle handle = 0;
  context.call("import memory", &Driver::cuMemImportFromShareableHandle, &handle,
               reinterpret_cast<void*>(static_cast<std::intptr_t>(fd)), kByDescriptor);
  return handle;
}

void add_peer(Backend& gpu, int ordinal) { static_cast<CudaBackend&>(gpu).add_peer(ordinal); }

bool has_peer(Backend& gpu, int ordinal) {
  return static_cast<CudaBackend&>(gpu).peers().contains(ordinal);
}

std::size_t current_gpu_ordinal(Backend& any) {
  CUdevice device = 0;
  const bool has_context = context_of(any).driver().cuCtxGetDevice(&device) == CUDA_SUCCESS;
  return has_context ? static_cast<std::size_t>(device) : 0;
}

std::size_t gpu_ordinal_of_stream(Backend& any, void* stream) {
  const Driver& driver = context_of(any).driver();
  const GatePass pass;
  CUcontext context = nullptr;
  if (!pass.granted() ||
      driver.cuStreamGetCtx(static_cast<CUstream>(stream), &context) != CUDA_SUCCESS ||
      driver.cuCtxPushCurrent(context) != CUDA_SUCCESS)
    throw Error(Errc::invalid_argument, "stream", text("{} is not a CUDA stream", stream));
  const std::size_t ordinal = current_gpu_ordinal(any);
  driver.cuCtxPopCurrent(&context);
  return ordinal;
}

}  // namespace vramp::detail
