// Three processes: a camera fills frames, a cropper passes their first rows on, and a viewer checks
// them. Start them in any order, on a GPU if there is one:
//
//   pipeline viewer & pipeline cropper & pipeline camera
//
// Kill one and start it again: its neighbours wait for it.

#include <vramp/vramp.hpp>

#include <algorithm>
#include <iostream>
#include <vector>

namespace {

constexpr std::int64_t kWidth = 640;
constexpr std::int64_t kHeight = 480;
constexpr std::int64_t kCroppedHeight = 64;

/// Runs `step` until the channel that it reads has been closed.
template <class Step>
void until_the_end(Step step) {
  for (bool more = true; more;) {
    try {
      more = step();
    } catch (const vramp::Error& error) {
      if (error.code() == vramp::Errc::peer_closed) return;
      if (error.code() != vramp::Errc::peer_died) throw;
      std::cerr << error.what() << '\n';
    }
  }
}

void camera(vramp::Device& device) {
  vramp::Stream stream(device);
  auto frames =
      vramp::ChannelWriter::create("frames", device, {vramp::DType::u8, {kHeight, kWidth}});
  frames.await_readers(1);
  until_the_end([&, shade = 0]() mutable {
    vramp::Draft frame = frames.borrow(stream);
    stream.fill(frame.data(), static_cast<std::byte>(++shade), frames.slot_bytes());
    frame.publish(frames.slot_bytes());
    return shade < 100;
  });
}

void cropper(vramp::Device& device) {
  vramp::Stream stream(device);
  auto crops =
      vramp::ChannelWriter::create("crops", device, {vramp::DType::u8, {kCroppedHeight, kWidth}});
  crops.await_readers(1);
  auto frames = vramp::ChannelReader::open("frames", {.wait = true});
  until_the_end([&] {
    vramp::Draft crop = crops.borrow(stream);
    const vramp::Delivery frame = frames.borrow(stream);
    stream.copy(crop.data(), frame.data(), crops.slot_bytes());
    crop.publish(crops.slot_bytes());
    return true;
  });
}

void viewer() {
  auto crops = vramp::ChannelReader::open("crops", {.wait = true});
  std::vector<unsigned char> pixels(crops.slot_bytes());
  int even = 0;
  until_the_end([&] {
    crops.read(pixels.data(), pixels.size());
    even += std::ranges::count(pixels, pixels[0]) == std::ssize(pixels) ? 1 : 0;
    return true;
  });
  std::cout << even << " crops of one shade; the last was " << int{pixels[0]} << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string role = argc == 2 ? argv[1] : "";
  if (role == "camera") {
    camera(vramp::Device::open());
  } else if (role == "cropper") {
    cropper(vramp::Device::open());
  } else if (role == "viewer") {
    viewer();
  } else {
    std::cerr << "usage: pipeline camera|cropper|viewer\n";
    return 2;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
