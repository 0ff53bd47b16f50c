#include "device/gds.hpp"

#include <dlfcn.h>

#include <cstdlib>

#include "base/failure.hpp"
#include "base/settings.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/driver.hpp"

namespace vramp::detail {
namespace {

// Spelled out, so that the library builds without cufile.h.
struct GdsOutcome {
  int error;
  int cuda_error;
};

struct GdsDescription {
  FileHandleType type = FileHandleType::opaque_fd;
  alignas(void*) int fd = -1;
  const void* operations = nullptr;
};

struct Gds {
  void* library;
  GdsOutcome (*register_handle)(void**, GdsDescription*);
  void (*deregister_handle)(void*);
  GdsOutcome (*register_buffer)(const void*, std::size_t, int);
  GdsOutcome (*deregister_buffer)(const void*);
  ssize_t (*read)(void*, void*, std::size_t, off_t, off_t);
  ssize_t (*write)(void*, void*, std::size_t, off_t, off_t);
};

void check_gds(int code, std::string_view action, const std::string& subject) {
  if (code == 0) return;
  const std::error_code error = static_cast<OpError>(code);
  throw Error(error, subject,
              text("libcufile cannot {} {}: {}", action, quote(subject), error.message()),
              "vramp's own engine works on any file system.");
}

Gds open_gds() {
  const InContext context(nullptr);  // Without a GPU it may never return.
  const std::string path = gds_library_setting();
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const auto absent = [&](std::string_view reason) {
    return Error(OpError::driver_not_initialized, path,
                 text("cannot use NVIDIA's libcufile: {}", reason),
                 "Set VRAMP_GDS_LIBRARY to its path; `pip install nvidia-cufile` has it.");
  };
  if (library == nullptr) throw absent(dlerror());
  if (dlsym(library, kDropInSymbol) != nullptr) throw absent("that name leads to vramp's drop-in");
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) throw absent(text("it has no {}", name));
  };
  Gds gds{};
  gds.library = library;
  GdsOutcome (*start)() = nullptr;
  find(start, "cuFileDriverOpen");
  find(gds.register_handle, "cuFileHandleRegister");
  find(gds.deregister_handle, "cuFileHandleDeregister");
  find(gds.register_buffer, "cuFileBufRegister");
  find(gds.deregister_buffer, "cuFileBufDeregister");
  find(gds.read, "cuFileRead");
  find(gds.write, "cuFileWrite");
  setenv("CUFILE_LOGFILE_PATH", "/dev/null", 0);  // Or it writes to the working directory.
  check_gds(start().error, "start", path);
  return gds;
}

const Gds& gds() {
  static const Gds opened = open_gds();
  return opened;
}

}  // namespace

InContext::InContext(Device* gpu) : gpu_(gpu != nullptr ? *gpu : Device::open("cuda")) {
  const GatePass pass;
  Context& context = context_of(gpu_.backend());
  context.check(context.enter(), "use the context");
}

InContext::~InContext() {
  const GatePass pass;
  CUcontext popped = nullptr;
  context_of(gpu_.backend()).driver().cuCtxPopCurrent(&popped);
}

GdsFile::GdsFile(int fd, std::string name) : name_(std::move(name)) {
  const InContext context(nullptr);
  GdsDescription description{.fd = fd};
  check_gds(gds().register_handle(&handle_, &description).error, "use", name_);
}

GdsFile::~GdsFile() {
  if (!process_exiting()) failure_of([&] { gds().deregister_handle(handle_); });
}

std::size_t GdsFile::transfer(Opcode opcode, Device* gpu, std::byte* base,
                              std::span<std::byte> memory, std::uint64_t offset) const {
  const InContext context(gpu);
  const bool reads = opcode == Opcode::read;
  const ssize_t count = (reads ? gds().read : gds().write)(
      handle_, base, memory.size(), static_cast<off_t>(offset), memory.data() - base);
  if (count == -1) throw system_error(errno != 0 ? errno : EIO, reads ? "read" : "write to", name_);
  if (count < 0) check_gds(static_cast<int>(-count), reads ? "read" : "write to", name_);
  return static_cast<std::size_t>(count);
}

void register_with_gds(Device* gpu, const void* buffer, std::size_t bytes) {
  const InContext context(gpu);
  check_gds(gds().register_buffer(buffer, bytes, 0).error, "register", text("{}", buffer));
}

void deregister_with_gds(Device* gpu, const void* buffer) {
  const InContext context(gpu);
  check_gds(gds().deregister_buffer(buffer).error, "deregister", text("{}", buffer));
}

void* gds_library() { return gds().library; }

}  // namespace vramp::detail
