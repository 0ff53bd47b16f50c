#include <future>

#include "ipc/ipc_support.hpp"
#include "support/native_cuda.hpp"
#include "vramp/compat/carma_ipcs.h"

namespace vramp::test {

class Carma : public OnEachDevice, protected OwnKeeper {
 protected:
  /// errno for a result of 1, and otherwise minus the result.
  static int outcome(int result) { return result == 1 ? errno : result; }

  CarmaIPCS one_;
  CarmaIPCS other_;
};
VRAMP_ON_EACH_DEVICE(Carma);

TEST_P(Carma, HasIdsOfEachKindApart) {
  std::size_t bytes = 0;
  CUipcMemHandle memory{};
  CUipcEventHandle event{};
  EXPECT_EQ(one_.alloc_transfer_shm(1, 10), 0);
  EXPECT_EQ(outcome(other_.wait_barrier(1)), EINVAL);
  EXPECT_EQ(one_.init_barrier(1, 1), 0);
  EXPECT_EQ(other_.wait_barrier(1), 0);
  EXPECT_EQ(outcome(other_.alloc_transfer_shm(1, 10)), EEXIST);
  EXPECT_EQ(outcome(other_.init_barrier(1, 1)), EEXIST);
  EXPECT_EQ(outcome(other_.get_memHandle(1, &memory)), EINVAL);
  EXPECT_EQ(outcome(other_.get_eventHandle(1, &event)), EINVAL);
  EXPECT_EQ(outcome(other_.get_size_transfer_shm(1, nullptr)), EINVAL);
  one_.free_transfer_shm(1);
  EXPECT_EQ(outcome(other_.map_transfer_shm(1)), EINVAL);
  EXPECT_EQ(one_.alloc_transfer_shm(1, 20), 0);
  EXPECT_EQ(other_.get_size_transfer_shm(1, &bytes), 0);
  EXPECT_EQ(bytes, 20U);
}

TEST_P(Carma, AWriteReplacesTheContentAndNothingIsCutShort) {
  const bool on_gpu = GetParam() == "cuda";
  std::string found = "------";
  std::size_t bytes = 1;
  ASSERT_EQ(one_.alloc_transfer_shm(1, 5), 0);
  EXPECT_EQ(other_.read_transfer_shm(1, found.data(), 6), 0);
  EXPECT_EQ(outcome(one_.write_transfer_shm(1, "123456", 6)), EMSGSIZE);
  EXPECT_EQ(one_.write_transfer_shm(1, "12345", 5), 0);
  EXPECT_EQ(other_.write_transfer_shm(1, "abc", 3), 0);
  EXPECT_EQ(one_.get_datasize_transfer_shm(1, &bytes), 0);
  EXPECT_EQ(bytes, 3U);
  EXPECT_EQ(outcome(one_.read_transfer_shm(1, found.data(), 2)), EMSGSIZE);

  const Region region = Region::create(device(), 3);
  EXPECT_EQ(outcome(one_.read_transfer_shm(1, region.data(), 3, !on_gpu)), EINVAL);
  EXPECT_EQ(on_gpu ? one_.map_transfer_shm(1) : 0, 0);
  EXPECT_EQ(one_.read_transfer_shm(1, region.data(), 3, on_gpu), 0);
  EXPECT_EQ(one_.unmap_transfer_shm(1), 0);
  EXPECT_EQ(one_.write_transfer_shm(1, region.data() + 1, 2, on_gpu), 0);
  for (const std::size_t at : {0U, 3U}) EXPECT_EQ(other_.read_transfer_shm(1, &found[at], 3), 0);
  EXPECT_EQ(found, "bc-bc-");
}

TEST_P(Carma, FreeingEndsTheWaitsOfBoardsAndBarriers) {
  ASSERT_EQ(one_.alloc_transfer_shm(1, 1, true), 0);
  ASSERT_EQ(one_.init_barrier(1, 2), 0);
  char found = 0;
  const auto read = [&] { return outcome(other_.read_transfer_shm(1, &found, 1)); };
  const auto waits = [](const std::future<int>& call) {
    return call.wait_for(std::chrono::milliseconds(200)) == std::future_status::timeout;
  };
  auto reading = std::async(std::launch::async, read);
  EXPECT_TRUE(waits(reading));
  one_.write_transfer_shm(1, "x", 1);
  EXPECT_EQ(reading.get(), 0);
  EXPECT_EQ(found, 'x');

  reading = std::async(std::launch::async, read);
  auto meeting = std::async(std::launch::async, [&] { return outcome(other_.wait_barrier(1)); });
  EXPECT_TRUE(eventually([] { return request_listing({}).objects.at(0).users == 2; }));
  EXPECT_TRUE(waits(reading) && waits(meeting));
  one_.free_transfer_shm(1);
  one_.free_barrier(1);
  EXPECT_EQ(reading.get(), ECANCELED);
  EXPECT_EQ(meeting.get(), ECANCELED);
}

TEST_P(Carma, SaysWhyAPointerHasNoHandle) {
  if (GetParam() == "host") GTEST_SKIP() << "needs a GPU";
  const Region region = Region::create(device(), 1);
  EXPECT_EQ(one_.register_cudptr(1, reinterpret_cast<CUdeviceptr>(region.data())), -2);
  EXPECT_THAT(CarmaIPCS::last_error(), HasSubstr("vramp's regions"));
  const CurrentContext context;
  CUdeviceptr start = 0;
  require_success(VRAMP_DRIVER(cuMemAlloc)(&start, 1000));
  EXPECT_EQ(outcome(one_.register_cudptr(1, start + 8)), EINVAL);
  EXPECT_EQ(one_.register_cudptr(1, start), 0);
  EXPECT_EQ(outcome(other_.register_cudptr(1, start)), EEXIST);
  one_.free_memHandle(1);
  EXPECT_THAT(object_names(), ElementsAre());
  require_success(VRAMP_DRIVER(cuMemFree)(start));
}

}  // namespace vramp::test
