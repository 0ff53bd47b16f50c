#include "bench/rallies.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <array>

#include "base/sizes.hpp"
#include "base/spin.hpp"
#include "base/text.hpp"
#include "bench/tools.hpp"
#include "device/relay.hpp"
#include "vramp/barrier.hpp"
#include "vramp/channel.hpp"
#include "vramp/error.hpp"
#include "vramp/region.hpp"
#include "vramp/shared_buffer.hpp"

namespace vramp::detail {
namespace {

void require_relayed(std::uint64_t first, std::uint64_t found, std::size_t times) {
  while (times-- > 0) first = relayed(first);
  if (first != found) throw Error(Errc::device_failure, "bench", "a message came back changed");
}

ArrayType plain_bytes(std::size_t count) { return {DType::u8, {static_cast<std::int64_t>(count)}}; }

SharedBuffer common_buffer(const std::string& name, Device& device, std::size_t bytes) {
  return SharedBuffer::create(name, device, plain_bytes(bytes), Others::write, {.exist_ok = true});
}

/// One cache line, whose first word counts the turns.
class Baton {
 public:
  explicit Baton(const Court& court)
      : court_(court),
        line_(common_buffer(court.prefix + "baton", Device::open("host"), 64)),
        turn_(court.serves ? 0 : 1) {}

  [[nodiscard]] std::uint64_t* words() const { return static_cast<std::uint64_t*>(line_.data()); }

  void pass() {
    std::atomic_ref(words()[0]).store(turn_ + 1, std::memory_order_release);
    turn_ += 2;
  }

  void take() const {
    for (unsigned spins = 1; std::atomic_ref(words()[0]).load() != turn_; ++spins) {
      relax_cpu();
      if (spins % 16384 != 0) continue;
      court_.deadline.check("the other process");
      sched_yield();
    }
  }

  /// Has `hit` run while this side holds it.
  template <class Hit>
  void play(Hit hit) {
    if (!court_.serves) take();
    hit();
    pass();
    if (court_.serves) take();
  }

 private:
  Court court_;
  SharedBuffer line_;
  std::uint64_t turn_;
};

class CacheLine final : public Rally {
 public:
  explicit CacheLine(const Court& court) : baton_(court) {}

  void play() override {
    baton_.play([word = baton_.words() + 1] { *word = relayed(*word); });
  }
  void verify(std::size_t rounds) override { require_relayed(0, baton_.words()[1], 2 * rounds); }

 private:
  Baton baton_;
};

/// A message of one cache line, of which each side changes every word.
template <class Transport>
class SmallMessages final : public Rally {
 public:
  explicit SmallMessages(const Court& court) : serves_(court.serves), transport_(court) {
    fill_random(std::as_writable_bytes(std::span(first_)), 1);
  }

  // Neither a loan nor a release holds a message up.
  void play() override {
    if (!serves_) {
      target_ = transport_.loan();
      last_ = transport_.take();
    }
    for (std::size_t i = 0; i < first_.size(); ++i) target_[i] = relayed(last_[i]);
    transport_.publish();
    if (last_ != first_.data()) transport_.release();
    if (serves_) {
      target_ = transport_.loan();
      last_ = transport_.take();
    }
  }

  void verify(std::size_t rounds) override {
    for (std::size_t i = 0; i < first_.size(); ++i)
      require_relayed(first_[i], last_[i], 2 * rounds);
  }

 private:
  bool serves_;
  Transport transport_;
  std::array<std::uint64_t, 8> first_{};
  const std::uint64_t* last_ = first_.data();
  std::uint64_t* target_ = serves_ ? transport_.loan() : nullptr;
};

struct ChannelPair {
  ChannelPair(const Court& court, Device& device, std::size_t bytes, const ChannelOptions& options)
      : deadline(court.deadline),
        writer(ChannelWriter::create(court.prefix + (court.serves ? "out" : "back"), device,
                                     plain_bytes(bytes), options)),
        reader(ChannelReader::open(court.prefix + (court.serves ? "back" : "out"),
                                   {.wait = true, .deadline = deadline}, options.wait_mode)) {}

  Deadline deadline;
  ChannelWriter writer;
  ChannelReader reader;
};

constexpr std::size_t kSmallMessage = 64;

struct HostChannels : ChannelPair {
  explicit HostChannels(const Court& court)
      : ChannelPair(court, Device::open("host"), kSmallMessage,
                    {.slots = 16, .wait_mode = WaitMode::spin}) {}

  std::uint64_t* loan() {
    return static_cast<std::uint64_t*>(draft.emplace(writer.borrow({}, deadline)).data());
  }
  const std::uint64_t* take() {
    return static_cast<const std::uint64_t*>(delivery.emplace(reader.borrow({}, deadline)).data());
  }
  void publish() {
    if (draft) draft->publish(kSmallMessage);
  }
  void release() { delivery.reset(); }

  std::optional<Draft> draft;
  std::optional<Delivery> delivery;
};

/// As bench/iceoryx_peer.cpp has it.
class PeerLibrary {
 public:
  explicit PeerLibrary(const Court& court)
      : library_(dlopen(court.peer_library.c_str(), RTLD_NOW)) {
    void (*open)(int) = nullptr;
    find(open, "vramp_peer_open");
    find(loan, "vramp_peer_loan");
    find(take, "vramp_peer_take");
    find(publish, "vramp_peer_publish");
    find(release, "vramp_peer_release");
    open(court.serves ? 1 : 0);
  }

  std::uint64_t* (*loan)() = nullptr;
  const std::uint64_t* (*take)() = nullptr;
  void (*publish)() = nullptr;
  void (*release)() = nullptr;

 private:
  template <class Function>
  void find(Function*& function, const char* name) const {
    function = library_ != nullptr ? reinterpret_cast<Function*>(dlsym(library_, name)) : nullptr;
    if (function == nullptr) throw Error(Errc::not_found, name, dlerror());
  }

  void* library_;
};

/// Neither side may pass before the other has counted its arrival.
template <class Meeting>
class Meetings final : public Rally {
 public:
  explicit Meetings(const Court& court)
      : side_(court.serves ? 0 : 1),
        counts_(common_buffer(court.prefix + "counts", Device::open("host"), 4 * kKiB)),
        meeting_(court) {}

  void play() override {
    count(side_).store(++rounds_, std::memory_order_relaxed);
    meeting_.wait();
    early_ = early_ || count(1 - side_).load(std::memory_order_relaxed) < rounds_;
  }

  void verify(std::size_t /*rounds*/) override {
    if (early_) throw Error(Errc::device_failure, "bench", "a barrier let one side pass alone");
  }

 private:
  std::atomic_ref<std::uint64_t> count(std::size_t side) {
    return std::atomic_ref(static_cast<std::uint64_t*>(counts_.data())[32 * side]);
  }

  std::size_t side_;
  SharedBuffer counts_;
  Meeting meeting_;
  std::uint64_t rounds_ = 0;
  bool early_ = false;
};

struct OwnBarrier {
  explicit OwnBarrier(const Court& court)
      : deadline(court.deadline),
        barrier(Barrier::create(court.prefix + "barrier", 2, {.exist_ok = true})) {}
  void wait() { barrier.wait(deadline); }

  Deadline deadline;
  Barrier barrier;
};

struct PthreadBarrier {
  explicit PthreadBarrier(const Court& court)
      : memory(common_buffer(court.prefix + "barrier", Device::open("host"),
                             sizeof(pthread_barrier_t))) {
    if (!court.serves) return;
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(static_cast<pthread_barrier_t*>(memory.data()), &attributes, 2);
  }
  void wait() const { pthread_barrier_wait(static_cast<pthread_barrier_t*>(memory.data())); }

  SharedBuffer memory;
};

/// The random words that the server's first kernel reads.
class Seed {
 public:
  Seed(Stream& stream, void* place, std::size_t bytes)
      : stream_(stream), step_(bytes / kRelayWords) {
    fill_random(std::as_writable_bytes(std::span(words_)), bytes);
    for (std::size_t i = 0; i < kRelayWords; ++i)
      stream.upload(static_cast<std::byte*>(place) + (i * step_),
                    std::as_bytes(std::span(&words_[i], 1)));
    stream.synchronize();
  }

  void verify(const void* place, std::size_t rounds) const {
    for (std::size_t i = 0; i < kRelayWords; ++i) {
      std::uint64_t found = 0;
      stream_.download(std::as_writable_bytes(std::span(&found, 1)),
                       static_cast<const std::byte*>(place) + (i * step_));
      stream_.synchronize();
      require_relayed(words_[i], found, 2 * rounds);
    }
  }

 private:
  Stream& stream_;
  std::size_t step_;
  std::array<std::uint64_t, kRelayWords> words_{};
};

/// A kernel on each side, with nothing between them but a cache line.
class ContextSwitches final : public Rally {
 public:
  explicit ContextSwitches(const Court& court)
      : baton_(court),
        stream_(*court.device),
        words_(common_buffer(court.prefix + "words", *court.device, 4 * kKiB)) {
    if (court.serves) seed_.emplace(stream_, words_.data(), words_.bytes());
  }

  void play() override {
    baton_.play([&] {
      relay(stream_, words_.data(), words_.data(), words_.bytes());
      stream_.synchronize();
    });
  }

  void verify(std::size_t rounds) override {
    if (seed_) seed_->verify(words_.data(), rounds);
  }

 private:
  Baton baton_;
  Stream stream_;
  SharedBuffer words_;
  std::optional<Seed> seed_;
};

class DeviceChannels final : public Rally {
 public:
  DeviceChannels(const Court& court, std::size_t bytes)
      : serves_(court.serves),
        stream_(*court.device),
        first_(Region::create(*court.device, bytes)),
        seed_(stream_, first_.data(), bytes),
        channels_(court, *court.device, bytes, {.slots = 2, .wait_mode = WaitMode::spin}) {}

  void play() override {
    auto& [deadline, writer, reader] = channels_;
    Draft draft = writer.borrow(stream_, deadline);
    if (!serves_) last_ = reader.borrow(stream_, deadline);
    relay(stream_, draft.data(), last_ ? last_->data() : first_.data(), writer.slot_bytes());
    draft.publish(writer.slot_bytes());
    last_.reset();
    if (serves_) last_ = reader.borrow(stream_, deadline);
  }

  void verify(std::size_t rounds) override {
    seed_.verify(last_ ? last_->data() : first_.data(), rounds);
  }

 private:
  bool serves_;
  Stream stream_;
  Region first_;
  Seed seed_;
  ChannelPair channels_;
  std::optional<Delivery> last_;
};

/// Empty messages, each with a stream, as fast as they go.
class Endurance final : public Rally {
 public:
  explicit Endurance(const Court& court)
      : serves_(court.serves),
        stream_(*court.device),
        channels_(court, *court.device, 4 * kKiB, {.slots = 64}) {}

  void play() override {
    if (serves_) {
      sequence_ = channels_.writer.borrow(stream_, channels_.deadline).publish(0);
    } else if (channels_.reader.borrow(stream_, channels_.deadline).info().sequence !=
               ++sequence_) {
      throw Error(Errc::device_failure, "bench", "a message is missing");
    }
  }

  void verify(std::size_t rounds) override {
    if (sequence_ != rounds) throw Error(Errc::device_failure, "bench", "a message is missing");
  }

 private:
  bool serves_;
  Stream stream_;
  ChannelPair channels_;
  std::uint64_t sequence_ = 0;
};

}  // namespace

std::unique_ptr<Rally> make_rally(const std::string& kind, const Court& court) {
  if (kind == "cache-line") return std::make_unique<CacheLine>(court);
  if (kind == "spinning") return std::make_unique<SmallMessages<HostChannels>>(court);
  if (kind == "peer") return std::make_unique<SmallMessages<PeerLibrary>>(court);
  if (kind == "barrier") return std::make_unique<Meetings<OwnBarrier>>(court);
  if (kind == "pthread-barrier") return std::make_unique<Meetings<PthreadBarrier>>(court);
  if (kind == "switches") return std::make_unique<ContextSwitches>(court);
  if (kind == "small") return std::make_unique<DeviceChannels>(court, 4 * kKiB);
  if (kind == "large") return std::make_unique<DeviceChannels>(court, 256 * kMiB);
  if (kind == "endurance") return std::make_unique<Endurance>(court);
  throw Error(Errc::invalid_argument, kind, text("there is no rally {}", quote(kind)));
}

}  // namespace vramp::detail
