// A CUDA program for the tests to suspend, on the real driver or the fake. It answers each line of
// stdin with one line; see `commands`. Only its last few commands use vramp.

#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "suspend/program/kernels.hpp"
#include "vramp/vramp.h"
#include "vramp/vramp.hpp"

namespace {

using Words = std::istringstream;

constexpr std::size_t kChunk = 2U << 20U;
constexpr unsigned kChurnedWords = 64;

bool leaves_main = false;

void must(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

template <class T = std::size_t>
T next(Words& words) {
  T value{};
  words >> value;
  return value;
}

struct Gpu {
  explicit Gpu(CUdevice device) {
    must(cuInit(0));
    must(cuDevicePrimaryCtxRetain(&context, device));
    must(cuCtxPushCurrent(context));
    must(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  }

  /// As the CUDA runtime does it.
  void launch(const char* name, unsigned blocks, CUstream on, void** parameters) {
    std::call_once(loaded, [&] {
      must(cuModuleLoadData(&module, kTestKernels));
      must(cuGetProcAddress("cuLaunchKernel", reinterpret_cast<void**>(&launch_kernel), 12000, 0,
                            nullptr));
    });
    CUfunction function = nullptr;
    must(cuModuleGetFunction(&function, module, name));
    must(launch_kernel(function, blocks, 1, 1, 1, 1, 1, 0, on, parameters, nullptr));
  }

  CUcontext context = nullptr;
  CUstream stream = nullptr;
  std::once_flag loaded;
  CUmodule module = nullptr;
  decltype(&cuLaunchKernel) launch_kernel = nullptr;
};

std::string rest_of(std::istream& line) {
  std::string rest;
  std::getline(line >> std::ws, rest);
  return rest;
}

/// Device memory, and what it should hold.
struct Block {
  Gpu* gpu;
  CUdeviceptr address;
  std::string expected;

  void upload(CUstream stream) const {
    must(cuMemcpyHtoDAsync(address, expected.data(), expected.size(), stream));
    must(cuStreamSynchronize(stream));
  }

  [[nodiscard]] bool is_intact(CUstream stream) const {
    std::string found(expected.size(), '\0');
    must(cuMemcpyDtoHAsync(found.data(), address, found.size(), stream));
    must(cuStreamSynchronize(stream));
    return found == expected;
  }

  void churn(CUstream stream, std::uint64_t round) {
    std::array<void*, 2> parameters{&address, &round};
    gpu->launch("churn", kChurnedWords, stream, parameters.data());
  }

  void expect_churn(std::uint64_t round) {
    auto* words = reinterpret_cast<std::uint64_t*>(expected.data());
    for (unsigned i = 0; i < kChurnedWords; ++i)
      words[i] = (words[i] * 6364136223846793005U) + round;
  }
};

/// No two pages are alike. Their 16-bit values have as many different exponents as is asked for.
std::string varied_bytes(std::size_t bytes, unsigned exponents = 256) {
  static std::atomic<std::uint64_t> pages{0};
  std::array<std::uint16_t, 2048> values{};
  for (unsigned i = 0; i < values.size(); ++i)
    values.at(i) =
        static_cast<std::uint16_t>((((120 + i) % exponents) << 7U) | ((i * 37) & 0x807FU));
  std::string made(bytes, 'x');
  for (std::size_t at = 0; at < bytes; at += 4096)
    std::memcpy(&made[at], values.data(), std::min<std::size_t>(4096, bytes - at));
  for (std::size_t at = 0; at + 8 <= bytes; at += 4096) {
    const std::uint64_t page = ++pages;
    std::memcpy(&made[at], &page, 8);
  }
  return made;
}

class Program {
 public:
  std::string obey(const std::string& line) {
    Words words(line);
    answer_ = "ok";
    try {
      commands_.at(next<std::string>(words))(words);
    } catch (const std::exception& error) {
      answer_ = error.what();
      std::erase(answer_, '\n');
    }
    return answer_;
  }

 private:
  void add(CUdeviceptr address, std::string contents) {
    blocks_.push_back({gpu_, address, std::move(contents)});
    blocks_.back().upload(gpu_->stream);
    answer_ = std::to_string(address);
  }

  static CUdeviceptr allocate(std::size_t bytes) {
    CUdeviceptr address = 0;
    must(cuMemAlloc(&address, bytes));
    return address;
  }

  void check() {
    for (const Block& block : blocks_) {
      must(cuCtxPushCurrent(block.gpu->context));
      if (!block.is_intact(block.gpu->stream)) answer_ = "differs";
      CUcontext popped = nullptr;
      must(cuCtxPopCurrent(&popped));
    }
  }

  /// Launches without pause, and now and then compares, frees and allocates.
  void work() {
    must(cuCtxPushCurrent(gpu_->context));
    CUstream stream = nullptr;
    must(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    for (Block block{gpu_, 0, varied_bytes(4096)}; !stopping_; must(cuMemFree(block.address))) {
      block.address = allocate(block.expected.size());
      block.upload(stream);
      for (int i = 0; i < 100; ++i) {
        const std::uint64_t round = ++launches_;
        block.churn(stream, round);
        block.expect_churn(round);
      }
      if (!block.is_intact(stream)) std::abort();
    }
  }

  /// As engines load weights, from a mapping of the file. The block has the file's second half
  /// and then its first, each after 1001 other bytes, so nothing is aligned.
  void load_mapped(const std::string& path) {
    const std::size_t half = std::filesystem::file_size(path) / 2;
    const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    auto* const file = static_cast<char*>(mmap(nullptr, 2 * half, PROT_READ, MAP_PRIVATE, fd, 0));
    close(fd);
    const std::string other = varied_bytes(1001);
    Block block{gpu_, allocate(2 * (other.size() + half)), ""};
    for (const std::string_view part :
         std::array<std::string_view, 4>{other, {file + half, half}, other, {file, half}}) {
      must(cuMemcpyHtoDAsync(block.address + block.expected.size(), part.data(), part.size(),
                             gpu_->stream));
      block.expected += part;
    }
    must(cuStreamSynchronize(gpu_->stream));
    munmap(file, 2 * half);
    blocks_.push_back(block);
  }

  /// As llama.cpp does without mmap: two aligned reads into a pinned buffer, each of which goes
  /// past the bytes that it uploads.
  void load_read(const std::string& path, int flags) {
    constexpr std::size_t kBlock = 4096;
    const std::size_t half = std::filesystem::file_size(path) / 2;
    const std::size_t room = ((half / kBlock) + 2) * kBlock;
    const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | flags);
    auto* const buffer = static_cast<char*>(std::aligned_alloc(kBlock, room));
    must(cuMemHostRegister(buffer, room, 0));
    Block block{gpu_, allocate(2 * half), ""};
    for (const std::size_t offset : {std::size_t{0}, half}) {
      lseek(fd, static_cast<off_t>(offset - (offset % kBlock)), SEEK_SET);
      if (read(fd, buffer, room) <= 0) std::abort();
      const std::string_view part(buffer + (offset % kBlock), half);
      must(cuMemcpyHtoDAsync(block.address + offset, part.data(), half, gpu_->stream));
      must(cuStreamSynchronize(gpu_->stream));
      block.expected += part;
    }
    must(cuMemHostUnregister(buffer));
    std::free(buffer);
    close(fd);
    blocks_.push_back(block);
  }

  /// Its own mapping, as of expandable segments, which it may then export.
  void map_own(std::size_t bytes) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

    CUdeviceptr address = 0;
    must(cuMemAddressReserve(&address, bytes, 0, 0, 0));
    must(cuMemCreate(&handle_, bytes, &properties, 0));
    map_at(address, bytes);
    add(address, varied_bytes(bytes));
  }

  /// The last mapping once more, through its handle, at other addresses.
  void map_again() {
    Block block = blocks_.back();
    must(cuMemAddressReserve(&block.address, block.expected.size(), 0, 0, 0));
    map_at(block.address, block.expected.size());
    blocks_.push_back(block);
  }

  void map_at(CUdeviceptr address, std::size_t bytes) const {
    CUmemAccessDesc access{};
    access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    must(cuMemMap(address, bytes, 0, handle_, 0));
    must(cuMemSetAccess(address, bytes, &access, 1));
  }

  /// Without vramp's own knowledge, as another library would.
  void import_foreign() {
    const auto shared = vramp::attach("w");
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      const std::string file = std::filesystem::read_symlink(entry);
      if (file.find("fake-gpu") == std::string::npos && file != "/dev/nvidiactl") continue;
      const std::intptr_t fd = std::stoi(entry.path().filename());
      if (cuMemImportFromShareableHandle(&handle_, reinterpret_cast<void*>(fd),
                                         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) == CUDA_SUCCESS)
        return;
    }
    answer_ = "nothing to import";
  }

  void end_capture() {
    CUgraph graph = nullptr;
    blocks_.front().churn(gpu_->stream, 2);
    must(cuStreamEndCapture(gpu_->stream, &graph));
    must(cuGraphInstantiateWithFlags(&graph_, graph, 0));
  }

  std::map<CUdevice, Gpu> gpus_;
  Gpu* gpu_ = &gpus_.try_emplace(0, 0).first->second;
  std::vector<Block> blocks_;
  std::string answer_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_{false};
  std::atomic<std::uint64_t> launches_{0};
  CUmemGenericAllocationHandle handle_ = 0;
  CUgraphExec graph_ = nullptr;
  std::vector<vramp::Tensor> attached_;
  std::vector<vramp::Region> regions_;

  std::map<std::string, std::function<void(Words&)>> commands_{
      {"gpu",
       [&](Words& words) {
         const auto ordinal = next<CUdevice>(words);
         gpu_ = &gpus_.try_emplace(ordinal, ordinal).first->second;
       }},
      {"create-context",
       [&](Words&) {
         CUcontext context = nullptr;
         must(cuInit(0));
         must(cuCtxCreate(&context, nullptr, 0, 0));
       }},
      {"allocate",
       [&](Words& words) {
         const auto bytes = next(words);
         add(allocate(bytes), varied_bytes(bytes));
       }},
      {"weights",
       [&](Words& words) {  // As compressible as bfloat16.
         const auto bytes = next(words);
         add(allocate(bytes), varied_bytes(bytes, 7));
       }},
      {"allocate-async",
       [&](Words& words) {
         const auto bytes = next(words);
         CUdeviceptr address = 0;
         must(cuMemAllocAsync(&address, bytes, gpu_->stream));
         must(cuMemFreeAsync(address, gpu_->stream));
         must(cuMemAllocAsync(&address, bytes, gpu_->stream));
         add(address, varied_bytes(bytes));
       }},
      {"load-mapped", [&](Words& words) { load_mapped(rest_of(words)); }},
      {"load-read", [&](Words& words) { load_read(rest_of(words), 0); }},
      {"load-direct", [&](Words& words) { load_read(rest_of(words), O_DIRECT); }},
      {"lock",
       [&](Words& words) {
         const struct flock shared{
             .l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = 0, .l_len = 0, .l_pid = 0};
         if (fcntl(open(rest_of(words).c_str(), O_RDONLY | O_CLOEXEC), F_SETLK, &shared) != 0)
           std::abort();
       }},
      {"flip-one",
       [&](Words& words) {  // On the GPU, with no copy that shows where the bytes are from.
         const auto at = next(words);
         Block& block = blocks_.back();
         must(cuMemsetD8Async(block.address + at,
                              static_cast<unsigned char>(block.expected.at(at) ^= 1), 1,
                              gpu_->stream));
         must(cuStreamSynchronize(gpu_->stream));
       }},
      {"free-memory",
       [&](Words&) {
         std::size_t free = 0;
         std::size_t total = 0;
         must(cuMemGetInfo(&free, &total));
         answer_ = std::to_string(free);
       }},
      {"query",
       [&](Words&) {
         CUdevice device = -1;
         int value = 0;
         must(cuCtxGetDevice(&device));
         must(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_WARP_SIZE, device));
         answer_ =
             std::to_string(device) +
             (cuStreamQuery(gpu_->stream) == CUDA_SUCCESS && value > 0 ? " finished" : " busy");
       }},
      {"zeros",
       [&](Words& words) {
         const auto bytes = next(words);
         add(allocate(bytes), std::string(bytes, '\0'));
       }},
      {"sparse",
       [&](Words& words) {  // Zeros but for the first two chunks, which alone are checked.
         const auto bytes = next(words);
         const CUdeviceptr address = allocate(bytes);
         must(cuMemsetD8Async(address, 0, bytes, gpu_->stream));
         add(address, varied_bytes(std::min(bytes, 2 * kChunk)));
       }},
      {"occupy",
       [&](Words& words) {  // All but that many bytes.
         std::size_t free = 0;
         std::size_t total = 0;
         must(cuMemGetInfo(&free, &total));
         blocks_.push_back({gpu_, allocate((free - next(words)) / kChunk * kChunk), ""});
       }},
      {"reserve", [&](Words& words) { blocks_.push_back({gpu_, allocate(next(words)), ""}); }},
      {"free",
       [&](Words&) {
         must(cuMemFree(blocks_.back().address));
         blocks_.pop_back();
       }},
      {"flip",
       [&](Words& words) {
         blocks_.back().expected.at(next(words)) ^= 1;
         blocks_.back().upload(gpu_->stream);
       }},
      {"range",
       [&](Words& words) {
         CUdeviceptr start = 0;
         std::size_t bytes = 0;
         must(cuMemGetAddressRange(&start, &bytes, next(words)));
         answer_ = std::to_string(start) + ' ' + std::to_string(bytes);
       }},
      {"check", [&](Words&) { check(); }},
      {"work",
       [&](Words&) {
         while (workers_.size() < 4) workers_.emplace_back([this] { work(); });
       }},
      {"launches", [&](Words&) { answer_ = std::to_string(launches_); }},
      {"rest",
       [&](Words&) {
         stopping_ = true;
         for (std::thread& worker : workers_) worker.join();
       }},
      {"spin",
       [&](Words& words) {
         auto nanoseconds = next(words) * 1000000;
         gpu_->launch("spin", 1, gpu_->stream, std::array<void*, 1>{&nanoseconds}.data());
       }},
      {"capture",
       [&](Words&) {
         blocks_.front().churn(gpu_->stream, 0);  // Loads the module.
         blocks_.front().expect_churn(0);
         must(cuStreamBeginCapture(gpu_->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
         blocks_.front().churn(gpu_->stream, 1);
       }},
      {"end-capture", [&](Words&) { end_capture(); }},
      {"replay",
       [&](Words&) {
         must(cuGraphLaunch(graph_, gpu_->stream));
         for (const std::uint64_t round : {1U, 2U}) blocks_.front().expect_churn(round);
       }},
      {"managed",
       [&](Words&) {
         CUdeviceptr address = 0;
         must(cuMemAllocManaged(&address, kChunk, CU_MEM_ATTACH_GLOBAL));
         add(address, varied_bytes(kChunk));
       }},
      {"legacy-ipc",
       [&](Words&) {
         CUipcMemHandle handle{};
         must(cuIpcGetMemHandle(&handle, blocks_.back().address));
       }},
      {"map", [&](Words& words) { map_own(next(words)); }},
      {"create-on-host",
       [&](Words&) {
         CUmemAllocationProp properties{};
         properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
         properties.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
         must(cuMemCreate(&handle_, kChunk, &properties, 0));
       }},
      {"map-again", [&](Words&) { map_again(); }},
      {"retain",
       [&](Words&) {
         must(cuMemRetainAllocationHandle(&handle_,
                                          reinterpret_cast<void*>(blocks_.back().address)));
       }},
      {"unmap",
       [&](Words&) {
         must(cuMemUnmap(blocks_.back().address, blocks_.back().expected.size()));
         blocks_.pop_back();
       }},
      {"export",
       [&](Words&) {
         int fd = -1;
         must(cuMemExportToShareableHandle(&fd, handle_, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                           0));
       }},
      {"import", [&](Words&) { import_foreign(); }},
      {"release", [&](Words&) { must(cuMemRelease(handle_)); }},
      {"handle-sigterm",
       [&](Words&) {
         std::signal(SIGTERM, [](int) { std::ignore = write(STDOUT_FILENO, "term\n", 5); });
       }},
      {"exit",
       [&](Words&) {
         std::ignore = std::atexit([] { cuCtxSynchronize(); });
         std::cout << "ok" << '\n';
         std::cin.get();
         std::exit(7);
       }},
      {"open",
       [&](Words& words) {
         answer_ = dlopen(next<std::string>(words).c_str(), RTLD_NOW) != nullptr ? "ok" : dlerror();
       }},
      {"use-up-descriptors",
       [&](Words&) {
         while (dup(STDIN_FILENO) >= 0) {
         }
       }},
      {"leave-main", [&](Words&) { leaves_main = true; }},
      {"c-notes",
       [&](Words&) {
         const vramp_suspend_options options{
             nullptr, true, false,
             [](const char* note, void* answer) { *static_cast<std::string*>(answer) = note; },
             &answer_};
         if (vramp_suspend(getpid(), -1, &options) != VRAMP_OK) answer_ = vramp_last_error();
       }},
      {"attach",
       [&](Words&) {
         const vramp::Tensor& tensor = attached_.emplace_back(vramp::attach("w").at("w"));
         std::string contents(tensor.bytes(), '\0');
         tensor.copy_to_host(std::as_writable_bytes(std::span(contents)));
         blocks_.push_back({gpu_, reinterpret_cast<CUdeviceptr>(tensor.data()), contents});
       }},
      {"region",
       [&](Words& words) {
         regions_.push_back(vramp::Region::create(vramp::Device::open("cuda:0"), next(words)));
         add(reinterpret_cast<CUdeviceptr>(regions_.back().data()),
             varied_bytes(regions_.back().size()));
       }},
      {"suspend", [&](Words&) { answer_ = std::to_string(vramp::suspend(getpid()).copied_bytes); }},
      {"state", [&](Words&) { answer_ = to_string(vramp::process_state(getpid())); }},
      {"resume", [&](Words&) { vramp::resume(getpid()); }},
  };
};

void serve(Program* program) {
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << program->obey(line) << '\n';
    if (!std::exchange(leaves_main, false)) continue;
    std::thread(serve, program).detach();
    syscall(SYS_exit, 0);  // This thread alone.
  }
}

}  // namespace

int main() {
  std::cout << std::unitbuf;
  try {
    static auto* const program = new Program;  // Its threads may outlast main().
    std::cout << getpid() << '\n';
    serve(program);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
