#include <c10/util/BFloat16.h>

#include <algorithm>
#include <cstring>
#include <format>
#include <functional>
#include <span>
#include <vector>

#include "engine/comm/communicator.h"

namespace temper::engine {
namespace {

std::string_view Bytes(Tensor tensor) {
  return {tensor.as<char>(), static_cast<size_t>(tensor.bytes())};
}

template <typename T, typename Combine>
void CombineBytes(const std::string& bytes, T* results, Combine combine) {
  for (size_t i = 0; i < bytes.size() / sizeof(T); ++i) {
    T value;
    std::memcpy(&value, bytes.data() + i * sizeof(T), sizeof(T));
    results[i] = combine(results[i], value);
  }
}

class StoreCommunicator final : public Communicator {
 public:
  StoreCommunicator(const Topology& topology, Store& store) : topology_(topology), store_(store) {}

  void Divide(const Topology& topology, bool /*by_host*/) override {
    topology_.group = topology.group;
  }

  void Gather(Peers peers, Tensor shard, Tensor whole) override {
    AllToAll(
        peers, [&](int) { return shard; },
        [&](int from, int64_t first, const std::string& bytes) {
          std::ranges::copy(bytes, whole.Cols(from * shard.cols + first, 0).as<char>());
        });
  }

  void ReduceScatter(Tensor whole, bool add, Tensor shard, Tensor staging) override {
    if (!staging.empty()) {
      for (float& term : std::span(whole.as<float>(), whole.cols)) term = c10::BFloat16(term);
    }
    Sum(Peers::kGroup, [&](int to) { return whole.Cols(to * shard.cols, shard.cols); }, add, shard);
  }

  void AllReduce(Peers peers, Tensor values, Stream /*stream*/) override {
    Sum(peers, [&](int) { return values; }, /*add=*/false, values);
  }

  void Maximise(Tensor values) override {
    AllToAll(
        Peers::kGroup, [&](int) { return values; },
        [&](int, int64_t first, const std::string& bytes) {
          CombineBytes(bytes, values.as<float>() + first, std::ranges::max);
        });
  }

  std::string Transport() override { return "TCP store"; }

 private:
  using Source = std::function<Tensor(int peer)>;

  void Sum(Peers peers, const Source& source, bool add, Tensor sums) {
    AllToAll(peers, source, [&](int from, int64_t first, const std::string& bytes) {
      const Tensor part = sums.Cols(first, 0);
      if (from == 0 && !add) {
        std::ranges::copy(bytes, part.as<char>());
      } else if (sums.dtype == DType::kF64) {
        CombineBytes(bytes, part.as<double>(), std::plus());
      } else {
        CombineBytes(bytes, part.as<float>(), std::plus());
      }
    });
  }

  // Sends each peer its vector, all of one size, a part at a time. A part has been sent to all
  // before it is received from any, so `receive` may overwrite the source.
  void AllToAll(Peers peers, const Source& source,
                const std::function<void(int, int64_t, const std::string&)>& receive) {
    const PeerSet set = topology_.SetOf(peers);
    const int64_t size = source(0).cols;
    const int64_t most = Store::kMaxValueBytes / SizeOf(source(0).dtype);
    for (int64_t first = 0; first < size; first += most, ++sequence_) {
      const auto part = [&](int to) {
        return Bytes(source(to).Cols(first, std::min(most, size - first)));
      };
      const auto key = [&](int from, int to) {
        return std::format("{}/{}>{}", sequence_, set.first + from * set.stride,
                           set.first + to * set.stride);
      };
      const std::string own(part(set.own));
      for (int to = 0; to < set.count; ++to) {
        if (to != set.own) store_.Set(key(set.own, to), part(to));
      }
      for (int from = 0; from < set.count; ++from) {
        receive(from, first, from == set.own ? own : store_.Take(key(from, set.own)));
      }
    }
  }

  Topology topology_;
  Store& store_;
  int64_t sequence_ = 0;
};

}  // namespace

std::unique_ptr<Communicator> MakeStoreCommunicator(const Topology& topology, Store& store) {
  return std::make_unique<StoreCommunicator>(topology, store);
}

}  // namespace temper::engine
