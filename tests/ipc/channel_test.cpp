#include <future>

#include "ipc/ipc_support.hpp"
#include "support/native_cuda.hpp"

namespace vramp::test {

class Channels : public OnEachDevice, protected OwnKeeper {
 protected:
  static ChannelWriter make(const ChannelOptions& options = {}, std::int64_t bytes = 16) {
    return ChannelWriter::create("c", device(), bytes_type(bytes), options);
  }

  static void send(ChannelWriter& writer, std::string_view text) {
    writer.write(text.data(), text.size(), at_once());
  }

  static std::string receive(ChannelReader& reader) {
    std::string text(reader.slot_bytes(), '\0');
    text.resize(reader.read(text.data(), text.size(), at_once()).bytes);
    return text;
  }

  static std::string text_of(const Delivery& delivery) {
    return read_back(device(), delivery.data(), delivery.info().bytes);
  }
};
VRAMP_ON_EACH_DEVICE(Channels);

TEST_P(Channels, CarryLengthSequenceAndTime) {
  auto writer = make();
  auto reader = ChannelReader::open("c", {.type = bytes_type(16)});
  const auto before = Deadline::Clock::now();
  send(writer, "first");
  send(writer, "");
  const Delivery first = reader.borrow();
  const Delivery second = reader.borrow();
  EXPECT_EQ(text_of(first), "first");
  EXPECT_EQ(std::tuple(second.info().bytes, second.info().sequence, second.info().missed),
            std::tuple(0U, 2U, 0U));
  EXPECT_TRUE(before <= first.info().time && first.info().time <= second.info().time &&
              second.info().time <= Deadline::Clock::now());
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(second.data()) % 256, 0U);
  EXPECT_FALSE(reader.try_borrow());
  message_of(Errc::timed_out, [&] { reader.borrow({}, at_once()); });
}

TEST_P(Channels, GiveEveryReaderEveryMessageWholeAndInOrder) {
  constexpr std::size_t kBytes = 8 * kKiB;
  constexpr unsigned kMessages = 150;
  for (const bool ordered : {false, true}) {
    auto writer = make({.slots = 3, .stream_ordered = ordered}, kBytes);
    const auto check = [](WaitMode wait_mode) {
      auto reader = ChannelReader::open("c", {}, wait_mode);
      std::array streams{Stream(device()), Stream(device())};
      const Region copies = Region::create(device(), kMessages * kBytes);
      std::string expected;
      for (unsigned n = 1; n <= kMessages; ++n) {
        Delivery delivery = reader.borrow(streams[n % 2]);
        streams[n % 2].copy(copies.data() + expected.size(), delivery.data(), kBytes);
        delivery.release();
        expected.append(kBytes, static_cast<char>(n));
      }
      for (const Stream& stream : streams) stream.synchronize();
      return read_back(device(), copies.data(), expected.size()) == expected;
    };
    std::array readers{std::async(std::launch::async, check, WaitMode::sleep),
                       std::async(std::launch::async, check, WaitMode::spin)};
    writer.await_readers(2);
    std::array streams{Stream(device()), Stream(device())};
    for (unsigned n = 1; n <= kMessages; ++n) {
      Draft draft = writer.borrow(streams[n % 2]);
      streams[n % 2].fill(draft.data(), static_cast<std::byte>(n), kBytes);
      EXPECT_EQ(draft.publish(kBytes), n);
    }
    for (auto& reader : readers) EXPECT_TRUE(reader.get());
  }
}

TEST_P(Channels, WaitForTheSlowestReaderAndItsOldestMessage) {
  auto writer = make({.slots = 2});
  auto fast = ChannelReader::open("c");
  auto slow = ChannelReader::open("c");
  for (const char* text : {"a", "b"}) send(writer, text);
  EXPECT_EQ(receive(fast), "a");
  Delivery older = slow.borrow();
  slow.borrow().release();
  EXPECT_FALSE(writer.try_borrow());
  EXPECT_EQ(receive(fast), "b");
  older.release();
  for (const char* text : {"c", "d"}) send(writer, text);
  message_of(Errc::timed_out, [&] { send(writer, "e"); });
  message_of(Errc::invalid_argument, [&] { older.release(); });
  EXPECT_EQ(receive(slow), "c");
}

TEST_P(Channels, KeepMessagesForTheNextReader) {
  auto writer = make({.slots = 3});
  for (const char* text : {"a", "b", "c"}) send(writer, text);
  {
    auto first = ChannelReader::open("c");
    EXPECT_EQ(receive(first), "a");
  }
  send(writer, "d");
  EXPECT_THAT(message_of(Errc::peer_closed, [&] { send(writer, "e"); }),
              HasSubstr("the last reader of channel 'c'"));
  message_of(Errc::timed_out, [&] { send(writer, "e"); });
  auto second = ChannelReader::open("c");
  for (const char* text : {"b", "c", "d"}) EXPECT_EQ(receive(second), text);
}

TEST_P(Channels, EndAfterTheLastMessageAndGoOnWithTheNextWriter) {
  std::optional writer = make();
  auto reader = ChannelReader::open("c");
  send(*writer, "last");
  writer.reset();
  EXPECT_EQ(receive(reader), "last");
  message_of(Errc::peer_closed, [&] { receive(reader); });
  message_of(Errc::timed_out, [&] { receive(reader); });
  EXPECT_EQ(make().borrow().publish(0), 2U);
  EXPECT_EQ(reader.borrow().info().sequence, 2U);
}

TEST_P(Channels, GiveTheLatestAndCountTheMissed) {
  auto writer = make({.slots = 4, .mode = ChannelMode::latest});
  std::array readers{ChannelReader::open("c"), ChannelReader::open("c")};
  std::vector<Delivery> held;
  for (auto& reader : readers) {
    send(writer, std::to_string(held.size()));
    held.push_back(reader.borrow());
  }
  for (int n = 3; n <= 50; ++n) send(writer, std::to_string(n));
  EXPECT_EQ(text_of(held[0]) + text_of(held[1]), "01");
  message_of(Errc::refused, [&] { readers[0].borrow(); });
  held.clear();
  const Delivery newest = readers[0].borrow();
  EXPECT_EQ(text_of(newest), "50");
  EXPECT_EQ(newest.info().missed, 48U);
  EXPECT_EQ(ChannelReader::open("c").borrow().info().missed, 0U);
}

TEST_P(Channels, NeverMakeTheWriterOfTheLatestWaitNorTearItsMessages) {
  constexpr std::size_t kBytes = 32 * kKiB;
  for (const bool ordered : {false, true}) {
    std::optional writer =
        make({.slots = 4, .mode = ChannelMode::latest, .stream_ordered = ordered}, kBytes);
    std::atomic<bool> enough{false};
    const auto count_torn = [&] {
      auto reader = ChannelReader::open("c");
      Stream stream(device());
      const Region copy = Region::create(device(), kBytes);
      int torn = 0;
      for (int read = 0; read < 30; ++read) {
        Delivery delivery = reader.borrow(stream);
        stream.copy(copy.data(), delivery.data(), kBytes);
        delivery.release();
        stream.synchronize();
        const std::string expected(kBytes, static_cast<char>(delivery.info().sequence));
        torn += read_back(device(), copy.data(), kBytes) == expected ? 0 : 1;
      }
      return torn;
    };
    auto torn = std::async(std::launch::async, [&] {
      auto other = std::async(std::launch::async, count_torn);
      const int sum = count_torn() + other.get();
      enough = true;
      return sum;
    });
    Stream stream(device());
    for (unsigned n = 1; !enough; ++n) {
      Draft draft = writer->borrow(stream, at_once());
      stream.fill(draft.data(), static_cast<std::byte>(n), kBytes);
      draft.publish(kBytes);
      if (n % 8 == 0) stream.synchronize();
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    EXPECT_EQ(torn.get(), 0);
  }
}

TEST_P(Channels, CopyFromAndToAnyMemory) {
  for (Device* home : {&device(), &Device::open("host")}) {
    for (const std::size_t bytes : {std::size_t{100}, (5 * kMiB) + 1}) {
      auto writer = ChannelWriter::create("c", *home, bytes_type(6 * kMiB), {.slots = 1});
      auto reader = ChannelReader::open("c");
      const std::string contents = random_bytes(bytes);
      const Region between = Region::create(device(), bytes);
      send(writer, contents);
      EXPECT_EQ(reader.read(between.data(), bytes).bytes, bytes);
      send(writer, std::string(bytes, 'x'));
      reader.borrow();
      writer.write(between.data(), bytes);
      EXPECT_TRUE(receive(reader) == contents);
    }
  }
}

TEST_P(Channels, NeverCutAMessageShort) {
  for (const ChannelMode mode : {ChannelMode::queue, ChannelMode::latest}) {
    auto writer = make({.mode = mode}, 4);
    auto reader = ChannelReader::open("c");
    EXPECT_THAT(message_of(Errc::too_large, [&] { send(writer, "12345"); }),
                HasSubstr("5 bytes does not fit in channel 'c', whose slots have 4"));
    {
      Draft draft = writer.borrow();
      message_of(Errc::too_large, [&] { draft.publish(5); });
      message_of(Errc::refused, [&] { writer.borrow(); });
    }
    send(writer, "1234");
    std::array<char, 3> small{};
    message_of(Errc::too_large, [&] { reader.read(small.data(), small.size()); });
    EXPECT_EQ(receive(reader), "1234");
  }
}

TEST_P(Channels, RefuseASecondWriterAndAnotherKindOfRing) {
  const auto writer = make();
  EXPECT_THAT(message_of(Errc::already_exists, [] { make(); }),
              HasSubstr(text("has a writer already, process {}", getpid())));
  EXPECT_THAT(message_of(Errc::wrong_type, [] { make({.slots = 5}); }),
              AllOf(HasSubstr("queue of 4 x U8 [16]"), HasSubstr("queue of 5")));
  message_of(Errc::wrong_type,
             [] { ChannelReader::open("c", {.type = ArrayType{DType::f32, {4}}}); });
  message_of(Errc::invalid_argument, [] { make({.slots = 1, .mode = ChannelMode::latest}); });
  message_of(Errc::invalid_argument, [] { make({}, -1); });
  std::vector<ChannelReader> readers;
  while (readers.size() < 63) readers.push_back(ChannelReader::open("c"));
  EXPECT_THAT(message_of(Errc::refused, [] { ChannelReader::open("c"); }), HasSubstr("63 times"));
  EXPECT_EQ(writer.readers(), 63U);
}

TEST_P(Channels, HaveDescriptorsThatAreReadableWhenABorrowWouldNotWait) {
  std::optional writer = make({.slots = 1});
  auto reader = ChannelReader::open("c");
  for (int round = 0; round < 3; ++round) {
    EXPECT_FALSE(is_readable(reader.descriptor()));
    EXPECT_TRUE(eventually([&] { return is_readable(writer->descriptor()); }));
    send(*writer, "x");
    EXPECT_FALSE(is_readable(writer->descriptor()));
    EXPECT_TRUE(eventually([&] { return is_readable(reader.descriptor()); }));
    receive(reader);
  }
  writer.reset();
  EXPECT_TRUE(eventually([&] { return is_readable(reader.descriptor()); }));
  message_of(Errc::peer_closed, [&] { reader.try_borrow(); });
  EXPECT_FALSE(is_readable(reader.descriptor()));
}

TEST_P(Channels, TakeNativeStreamsUnlessCapturedAndRefuseThoseOfOtherDevices) {
  if (GetParam() == "host") GTEST_SKIP() << "needs a GPU";
  auto writer = make({.stream_ordered = true});
  const Stream on_host(Device::open("host"));
  message_of(Errc::invalid_argument, [&] { writer.borrow(on_host); });
  const Stream stream(device());
  Draft draft = writer.borrow(StreamView::native(stream.native_handle()));
  const CurrentContext context;
  const CapturedGraph graph(stream.native_handle(),
                            [&] { message_of(Errc::refused, [&] { draft.publish(0); }); });
  EXPECT_EQ(draft.publish(0), 1U);
}

class ChannelsOnTheHost : public testing::Test, protected OwnKeeper {};

TEST_F(ChannelsOnTheHost, ShowAMessageOnlyOnceItsWorkHasFinished) {
  auto writer = ChannelWriter::create("c", Device::open("host"), bytes_type(1));
  auto reader = ChannelReader::open("c");
  HeldStream held;
  Draft draft = writer.borrow(held.stream);
  message_of(Errc::timed_out, [&] { draft.publish(1, at_once()); });
  EXPECT_FALSE(reader.try_borrow());
  held.lift();
  draft.publish(1);
  EXPECT_TRUE(reader.try_borrow());
}

TEST_F(ChannelsOnTheHost, LeaveTheWaitToTheStreamsIfAsked) {
  auto writer = ChannelWriter::create("c", Device::open("host"), bytes_type(1),
                                      {.slots = 1, .stream_ordered = true});
  auto reader = ChannelReader::open("c");
  HeldStream writing;
  HeldStream reading;
  Draft draft = writer.borrow(writing.stream);
  writing.stream.fill(draft.data(), std::byte{7}, 1);
  draft.publish(1);
  message_of(Errc::timed_out, [&] { reader.borrow({}, at_once()); });
  Delivery delivery = reader.borrow(reading.stream);
  std::byte found{};
  reading.stream.copy(&found, delivery.data(), 1);
  message_of(Errc::timed_out, [&] { delivery.release(at_once()); });
  writing.lift();
  delivery.release();
  EXPECT_FALSE(writer.try_borrow());
  reading.lift();
  writer.borrow();
  reading.stream.synchronize();
  EXPECT_EQ(found, std::byte{7});
}

TEST_F(ChannelsOnTheHost, AreNeitherUsedNorClosedByAForkedChild) {
  std::optional writer = ChannelWriter::create("c", Device::open("host"), bytes_type(1));
  std::optional reader = ChannelReader::open("c");
  std::ignore = reader->descriptor();
  writer->borrow().publish(1);
  std::optional delivery = reader->borrow();
  EXPECT_TRUE(passes_in_child([&] {
    message_of(Errc::forked, [&] { writer->borrow(); });
    message_of(Errc::forked, [&] { reader->borrow(); });
    delivery.reset();
    reader.reset();
    writer.reset();
  }));
  EXPECT_EQ(writer->readers(), 1U);
  EXPECT_FALSE(reader->try_borrow());
}

class SharingFaults : public OnFakeDriver, protected OwnKeeper {};

TEST_F(SharingFaults, LeaveNothingBehind) {
  const Stream stream(device());
  fail_each_call([&] {
    const auto buffer = SharedBuffer::create("b", device(), bytes_type(1));
    auto event = SharedEvent::create("e");
    auto writer = ChannelWriter::create("c", device(), bytes_type(1));
    auto reader = ChannelReader::open("c");
    writer.write(buffer.data(), 1);
    reader.borrow(stream).release();
    event.record(stream);
  });
  EXPECT_THAT(object_names(), ElementsAre());
}

}  // namespace vramp::test
