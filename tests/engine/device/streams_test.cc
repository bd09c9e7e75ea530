// Checks the waits as a GPU would run them: in any order that they allow.
#include "engine/device/streams.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <vector>

namespace temper::engine {
namespace {

using Clock = std::array<int, kStreamCount>;

// Keeps a vector clock for each stream.
class ClockedDevice final : public Device {
 public:
  // For a piece of work that is being queued.
  Clock Tick(Stream stream) {
    ++Of(stream)[static_cast<int>(stream)];
    return Of(stream);
  }

  void Record(int event, Stream stream) override { events_[event] = Of(stream); }
  void Wait(Stream stream, int event) override {
    std::ranges::transform(Of(stream), events_.at(event), Of(stream).begin(), std::ranges::max);
  }

  std::string Name() const override { return ""; }
  std::optional<double> PeakFlops() const override { return std::nullopt; }
  Rates MeasureRates() override { return {}; }
  int64_t MemoryLimit() const override { return 0; }
  int64_t MemoryInUse() const override { return 0; }
  Tensor Allocate(int64_t /*bytes*/) override { return {}; }
  void Free(Tensor /*block*/) override {}
  Tensor AllocateOnHost(int64_t /*bytes*/) override { return {}; }
  void CopyIn(const void* /*host*/, Tensor /*to*/) override {}
  void CopyOut(Tensor /*from*/, void* /*host*/) override {}
  void Copy(Tensor /*from*/, Tensor /*to*/, Stream /*stream*/) override {}
  void Zero(Tensor /*tensor*/) override {}
  void Stall(Stream /*stream*/, int /*microseconds*/) override {}
  void Synchronize() override {}
  void Stamp(int /*stamp*/) override {}
  double SecondsBetween(int /*first*/, int /*second*/) const override { return 0; }

 private:
  Clock& Of(Stream stream) { return streams_[static_cast<int>(stream)]; }

  std::array<Clock, kStreamCount> streams_{};
  std::map<int, Clock> events_;
};

struct Piece {
  Stream stream;
  Access access;
  Clock clock{};

  bool Before(const Piece& later) const {
    const auto own = static_cast<int>(stream);
    return clock[own] <= later.clock[own];
  }
};

bool Overlap(const std::vector<Tensor>& some, const std::vector<Tensor>& others) {
  return std::ranges::any_of(some, [&](const Tensor& a) {
    return std::ranges::any_of(others, [&](const Tensor& b) {
      return a.data < b.data + b.bytes() && b.data < a.data + a.bytes();
    });
  });
}

bool Conflict(const Access& a, const Access& b) {
  return Overlap(a.writes, b.writes) || Overlap(a.writes, b.reads) || Overlap(a.reads, b.writes);
}

TEST(Streams, WorkIsOrderedJustWhereMemoryOrItsStreamSaysSo) {
  std::array<std::byte, 64> memory{};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  ClockedDevice device;
  Streams streams(device, {});
  const auto some_bytes = [&] {
    return Tensor::Vector(&memory[random() % 56], DType::kByte, 1 + random() % 8);
  };
  for (int round = 0; round < 300; ++round) {
    const Piece start{Stream::kCompute, {}, device.Tick(Stream::kCompute)};
    streams.Fork();
    std::vector<Piece> pieces;
    std::vector<std::vector<bool>> follows;
    for (size_t b = 0; b < 30; ++b) {
      Piece& piece = pieces.emplace_back(static_cast<Stream>(random() % kStreamCount),
                                         Access{{some_bytes(), some_bytes()}, {some_bytes()}});
      streams.Run(piece.stream, kOnHost, piece.access,
                  [&] { piece.clock = device.Tick(piece.stream); });
      std::vector<bool>& needed = follows.emplace_back(b);
      for (size_t a = 0; a < b; ++a) {
        if (pieces[a].stream != piece.stream && !Conflict(pieces[a].access, piece.access)) continue;
        needed[a] = true;
        for (size_t earlier = 0; earlier < a; ++earlier) {
          if (follows[a][earlier]) needed[earlier] = true;
        }
      }
      for (size_t a = 0; a < b; ++a) ASSERT_EQ(pieces[a].Before(piece), needed[a]) << a << " " << b;
    }
    streams.Join();
    const Piece end{Stream::kCompute, {}, device.Tick(Stream::kCompute)};
    for (const Piece& piece : pieces) ASSERT_TRUE(start.Before(piece) && piece.Before(end));
  }
}

TEST(CpuDevice, CopiesOnlyOnceSomethingWaits) {
  const auto device = MakeCpuDevice(64);
  std::array<float, 3> values = {1, 0, 0};
  const auto at = [&](int i) { return Tensor::Vector(&values[i], DType::kF32, 1); };
  Streams streams(*device, {});
  streams.Fork();
  streams.Download(at(0), at(1));
  streams.Upload(at(1), at(2));
  EXPECT_THAT(values, ::testing::ElementsAre(1, 0, 0));
  streams.Compute({{at(2)}, {}}, [&] { EXPECT_THAT(values, ::testing::ElementsAre(1, 1, 1)); });
}

}  // namespace

}  // namespace temper::engine
