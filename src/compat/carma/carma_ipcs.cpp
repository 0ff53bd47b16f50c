#include "vramp/compat/carma_ipcs.h"

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <map>

#include "base/failure.hpp"
#include "base/mutex.hpp"
#include "base/text.hpp"
#include "compat/carma/transfer.hpp"
#include "device/locate.hpp"
#include "ipc/barrier_state.hpp"
#include "ipc/publication.hpp"

namespace vramp::compat {

using namespace detail;

namespace {

thread_local std::array<char, 1024> carma_error{};

constexpr int kCudaError = -2;

int errno_for(std::error_code code) {
  if (code.category() == std::generic_category()) return code.value();
  for (const auto& [errc, number] : {std::pair{Errc::already_exists, EEXIST},
                                     {Errc::too_large, EMSGSIZE},
                                     {Errc::canceled, ECANCELED},
                                     {Errc::peer_died, EOWNERDEAD},
                                     {Errc::out_of_memory, ENOMEM},
                                     {Errc::refused, EBUSY},
                                     {Errc::keeper_failure, EIO}}) {
    if (code == errc) return number;
  }
  return EINVAL;
}

/// `also_cudas` counts as a CUDA error too.
template <class Step>
int carma_call(Step step, Errc also_cudas = Errc::device_failure) noexcept {
  std::error_code code = std::make_error_code(std::errc::not_enough_memory);
  try {
    step();
    return 0;
  } catch (const std::exception& error) {
    std::snprintf(carma_error.data(), carma_error.size(), "%s", error.what());
    if (const auto* own = dynamic_cast<const Error*>(&error)) code = own->code();
  }
  if (code == Errc::device_failure || code == Errc::no_device || code == also_cudas) {
    std::fprintf(stderr, "vramp: %s\n", carma_error.data());
    return kCudaError;
  }
  errno = errno_for(code);
  return 1;
}

template <class T>
T& result_at(T* place) {
  if (place == nullptr) throw Error(Errc::invalid_argument, "carma", "the result has no place");
  return *place;
}

/// As cudaMemcpy would, a copy comes after the work of a GPU's default stream.
void follow_default_stream(const void* address, bool on_gpu) {
  Device* const gpu = locate(address).gpu;
  if ((gpu != nullptr) != on_gpu) {
    throw Error(
        Errc::invalid_argument, "gpuBuffer",
        text("{} is {}on a GPU, unlike what gpuBuffer says", address, on_gpu ? "not " : ""));
  }
  if (gpu != nullptr) await_stream(*gpu, StreamView::native(nullptr), {});
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage): CarmaIPCS::State has them.

/// Either end of a legacy handle.
struct HandleEnd {
  explicit HandleEnd(std::shared_ptr<NamedObject> opened)
      : named(std::move(opened)), subscription(std::in_place, *named) {}
  HandleEnd() : publication(std::in_place) {}

  [[nodiscard]] NamedObject& object() const noexcept { return *named; }

  std::shared_ptr<NamedObject> named;
  std::optional<Publication> publication;
  std::optional<Subscription> subscription;
};

struct BarrierEnd : BarrierState {
  explicit BarrierEnd(const std::shared_ptr<NamedObject>& barrier) : BarrierState(barrier, {}) {}
};

/// One kind's ids, and the objects that this process has open.
template <class End>
class Ids {
 public:
  Ids(const char* word, Kind kind) : word_(word), kind_(kind) {}

  [[nodiscard]] std::string name_of(unsigned id) const { return text("carma/{}/{}", word_, id); }

  void keep(unsigned id, std::shared_ptr<End> end) {
    const MutexLock lock(mutex_);
    open_[id].swap(end);
  }

  std::shared_ptr<End> at(unsigned id) {
    const MutexLock lock(mutex_);
    if (const auto known = open_.find(id); known != open_.end()) {
      if (!known->second->object().is_withdrawn()) return known->second;
      open_.erase(known);
    }
    auto opened = std::make_shared<End>(NamedObject::open(name_of(id), kind_, {}));
    return open_[id] = std::move(opened);
  }

  /// `last_words` gets it once it has no name.
  template <class LastWords>
  void free(unsigned id, LastWords last_words) noexcept {
    carma_call([&] {
      const auto end = at(id);
      request_drop(name_of(id), {});
      end->object().control().withdrawn = 1;
      last_words(*end);
      for (Bell& bell : end->object().control().bells) bell.ring();
      const MutexLock lock(mutex_);
      open_.erase(id);
    });
  }

  void free(unsigned id) noexcept {
    free(id, [](End& /*end*/) {});
  }

 private:
  const char* word_;
  Kind kind_;
  Mutex mutex_;
  std::map<unsigned, std::shared_ptr<End>> open_ GUARDED_BY(mutex_);
};

// NOLINTEND(misc-use-internal-linkage)

namespace {

/// `make` gives the Blueprint.
template <class Make>
int register_handle(Ids<HandleEnd>& ids, unsigned id, Make make) {
  return carma_call(
      [&] {
        auto end = std::make_shared<HandleEnd>();
        if (end->publication) end->named = end->publication->offer(ids.name_of(id), make(), {});
        ids.keep(id, std::move(end));
      },
      Errc::refused);
}

template <class Handle>
int get_handle(Ids<HandleEnd>& ids, unsigned id, Handle* handle) {
  return carma_call([&] {
    ids.at(id)->object().traits().legacy.handle.copy(result_at(handle).reserved, sizeof(Handle));
  });
}

}  // namespace
}  // namespace vramp::compat

using namespace vramp;
using namespace vramp::compat;

struct CarmaIPCS::State {
  Ids<HandleEnd> memories{"memory", Kind::buffer};
  Ids<HandleEnd> events{"event", Kind::event};
  Ids<Transfer> transfers{"transfer", Kind::channel};
  Ids<BarrierEnd> barriers{"barrier", Kind::barrier};
};

// NOLINTBEGIN(readability-identifier-naming): the names are CARMA's.

CarmaIPCS::CarmaIPCS() : state_(std::make_unique<State>()) {}
CarmaIPCS::~CarmaIPCS() = default;
const char* CarmaIPCS::last_error() noexcept { return carma_error.data(); }

int CarmaIPCS::register_cudptr(unsigned int id, CUdeviceptr dptr) {
  return register_handle(state_->memories, id, [&] {
    const LegacyExport exported = export_legacy_memory(reinterpret_cast<void*>(dptr));
    if (exported.offset != 0) {
      throw Error(
          Errc::invalid_argument, "dptr",
          text("{:#x} is {} bytes into an allocation, and its handle would open at the start", dptr,
               exported.offset),
          "Register the start, or use vramp::SharedBuffer::publish.");
    }
    const ArrayType bytes{DType::u8, {static_cast<std::int64_t>(exported.bytes)}};
    return Blueprint{{.kind = Kind::buffer,
                      .type = bytes,
                      .legacy = {.handle = exported.handle, .address = dptr}},
                     0,
                     exported.gpu,
                     exported.bytes};
  });
}

int CarmaIPCS::register_cuevent(unsigned int id, CUevent event) {
  return register_handle(state_->events, id, [&] {
    const std::string handle = export_legacy_event(event);
    return Blueprint{{.kind = Kind::event, .legacy = {.handle = handle}}};
  });
}

int CarmaIPCS::get_memHandle(unsigned int id, CUipcMemHandle* phandle) {
  return get_handle(state_->memories, id, phandle);
}

int CarmaIPCS::get_eventHandle(unsigned int id, CUipcEventHandle* phandle) {
  return get_handle(state_->events, id, phandle);
}

void CarmaIPCS::free_memHandle(unsigned int id) { state_->memories.free(id); }
void CarmaIPCS::free_eventHandle(unsigned int id) { state_->events.free(id); }

int CarmaIPCS::alloc_transfer_shm(unsigned int id, size_t bsize, bool isBoard) {
  return carma_call([&] {
    state_->transfers.keep(id, Transfer::create(state_->transfers.name_of(id), bsize, isBoard));
  });
}

int CarmaIPCS::get_size_transfer_shm(unsigned int id, size_t* bsize) {
  return carma_call([&] { result_at(bsize) = state_->transfers.at(id)->capacity(); });
}

int CarmaIPCS::get_datasize_transfer_shm(unsigned int id, size_t* bsize) {
  return carma_call([&] { result_at(bsize) = state_->transfers.at(id)->content_bytes(); });
}

int CarmaIPCS::map_transfer_shm(unsigned int id) {
  return carma_call([&] {
    const auto transfer = state_->transfers.at(id);
    transfer->object().payload()->prepare_for(Device::open("cuda"));
  });
}

int CarmaIPCS::unmap_transfer_shm(unsigned int id) {
  return carma_call([&] { state_->transfers.at(id)->object().payload()->pin.undo(); });
}

int CarmaIPCS::write_transfer_shm(unsigned int id, const void* src, size_t bsize, bool gpuBuffer) {
  return carma_call([&] {
    const auto transfer = state_->transfers.at(id);
    follow_default_stream(src, gpuBuffer);
    transfer->write(src, bsize);
  });
}

int CarmaIPCS::read_transfer_shm(unsigned int id, void* dst, size_t bsize, bool gpuBuffer) {
  return carma_call([&] {
    const auto transfer = state_->transfers.at(id);
    follow_default_stream(dst, gpuBuffer);
    transfer->read(dst, bsize);
  });
}

void CarmaIPCS::free_transfer_shm(unsigned int id) { state_->transfers.free(id); }

int CarmaIPCS::init_barrier(unsigned int id, unsigned int value) {
  return carma_call([&] {
    state_->barriers.keep(
        id, std::make_shared<BarrierEnd>(NamedObject::create(state_->barriers.name_of(id),
                                                             BarrierState::blueprint(value), {})));
  });
}

int CarmaIPCS::wait_barrier(unsigned int id) {
  return carma_call([&] { state_->barriers.at(id)->wait({}, WaitMode::sleep); });
}

void CarmaIPCS::free_barrier(unsigned int id) {
  state_->barriers.free(id, [](BarrierEnd& barrier) { barrier.cancel(); });
}

// NOLINTEND(readability-identifier-naming)
