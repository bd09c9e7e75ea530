// LibTorch's FlashAttention-2 allocates its results and temporaries itself, and its backward pass
// pads each example by 128 rows. So a pack is cut into groups of examples whose padded rows are
// bounded, and LibTorch's allocator is given one block, up front, that holds any group's tensors.
#include <ATen/Context.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <vector>

#include "engine/ops/cuda/attention.h"
#include "kernels/rows.h"

namespace temper::engine::cuda_ops {
namespace {

constexpr int64_t kExamplePadding = 128;
// A pack of up to this many examples is one group.
constexpr int64_t kExamplesInFullGroup = 16;
// The deterministic pass keeps more copies of dq the more SMs there are.
constexpr int64_t kMostSms = 192;
// The allocator's unit. Tensors of up to half of it come from blocks of their own, one unit each.
constexpr int64_t kUnit = 2 << 20;
constexpr int kSmallBlocks = 6;

int64_t MaxPaddedRows(const OpsShape& shape) {
  return shape.max_tokens + kExamplePadding * kExamplesInFullGroup;
}

// The tensors of a backward pass, which outweigh those of a forward pass.
int64_t LargeBlockBytes(const OpsShape& shape, bool deterministic) {
  const int64_t copies = deterministic ? CeilDiv(kMostSms, shape.heads) : 1;
  const int64_t padded_dim = RoundUp(shape.head_dim, shape.head_dim <= 128 ? 32 : 64);
  const int64_t sums = MaxPaddedRows(shape) * shape.heads * (copies * padded_dim + 1) * 4;
  const int64_t like_q = shape.max_tokens * shape.query_width() * 2;
  const int64_t like_k = shape.max_tokens * shape.kv_width() * 2;
  const int64_t ungrouped_dk_dv = shape.heads == shape.kv_heads ? 0 : 2 * like_q;
  // y and dy are copied when their rows have gaps, which only padding to 64 columns gives them.
  const int64_t dense_y_dy = shape.query_width() % 64 == 0 ? 0 : 2 * like_q;
  const int64_t bytes = sums + like_q + 2 * like_k + ungrouped_dk_dv + dense_y_dy;
  // The allocator rounds any smaller block up to ten units.
  return std::max(RoundUp(bytes, kUnit) + kUnit, 10 * kUnit);
}

class DeterministicScope {
 public:
  explicit DeterministicScope(bool on) {
    at::globalContext().setDeterministicAlgorithms(on, false);
  }
  ~DeterministicScope() { at::globalContext().setDeterministicAlgorithms(was_on_, warned_only_); }

 private:
  bool was_on_ = at::globalContext().deterministicAlgorithms();
  bool warned_only_ = at::globalContext().deterministicAlgorithmsWarnOnly();
};

class FlashAttention final : public PackedAttention {
 public:
  FlashAttention(const OpsShape& shape, bool deterministic, cudaStream_t stream)
      : shape_(shape),
        deterministic_(deterministic),
        stream_(c10::cuda::getStreamFromExternal(stream, c10::cuda::current_device())),
        options_(stream_.device()) {
    const c10::cuda::CUDAStreamGuard guard(stream_);
    no_random_state_ = at::empty({2}, options_.dtype(at::kUInt64));
    std::vector<at::Tensor> reserve = {Bytes(LargeBlockBytes(shape, deterministic))};
    for (int i = 1; i < 2 * kSmallBlocks; ++i) reserve.push_back(Bytes(kUnit / 2));
  }

  void SetBounds(std::span<const int32_t> bounds, Uploader& uploader) override {
    groups_.clear();
    std::vector<int32_t> table;
    for (size_t e = 0; e + 1 < bounds.size(); ++e) {
      const int64_t length = bounds[e + 1] - bounds[e];
      if (groups_.empty() || groups_.back().PaddedRowsWith(length) > MaxPaddedRows(shape_)) {
        groups_.push_back({.first_row = bounds[e], .first_bound = std::ssize(table)});
        table.push_back(0);
      }
      Group& group = groups_.back();
      group.rows += length;
      group.examples += 1;
      group.longest = std::max(group.longest, length);
      table.push_back(static_cast<int32_t>(group.rows));
    }
    table_ = uploader.Add(table);
  }

  void Forward(const Qkv& in, Tensor y, float* log_sums) override {
    const c10::cuda::CUDAStreamGuard guard(stream_);
    for (const Group& g : groups_) {
      const at::Tensor bounds = Bounds(g);
      const auto results = at::_flash_attention_forward(
          Heads(in.q, g), Heads(in.k, g), Heads(in.v, g), bounds, bounds, g.longest, g.longest,
          /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false);
      CopyOut(std::get<0>(results), y, g);
      const at::Tensor kept = LogSums(log_sums, g);
      const at::Tensor& made = std::get<1>(results);
      Require(made.sizes() == kept.sizes() && made.is_contiguous(), "log sums by head and token");
      Check(cudaMemcpyAsync(kept.data_ptr(), made.data_ptr(), made.nbytes(),
                            cudaMemcpyDeviceToDevice, stream_));
    }
  }

  void Backward(Tensor dy, const Qkv& in, Tensor y, float* log_sums, const Qkv& d_in) override {
    const c10::cuda::CUDAStreamGuard guard(stream_);
    const DeterministicScope scope(deterministic_);
    for (const Group& g : groups_) {
      const at::Tensor bounds = Bounds(g);
      const auto [dq, dk, dv] = at::_flash_attention_backward(
          Heads(dy, g), Heads(in.q, g), Heads(in.k, g), Heads(in.v, g), Heads(y, g),
          LogSums(log_sums, g), bounds, bounds, g.longest, g.longest, /*dropout_p=*/0,
          /*is_causal=*/true, no_random_state_, no_random_state_);
      CopyOut(dq, d_in.q, g);
      CopyOut(dk, d_in.k, g);
      CopyOut(dv, d_in.v, g);
    }
  }

 private:
  struct Group {
    int64_t first_row = 0;
    int64_t first_bound = 0;  // In the table, where a group's bounds start again from 0.
    int64_t rows = 0;
    int64_t examples = 0;
    int64_t longest = 2;  // Told of 1, the library takes a path for decoding, in another layout.

    int64_t PaddedRowsWith(int64_t length) const {
      return rows + length + (examples + 1) * kExamplePadding;
    }
  };

  at::Tensor Bytes(int64_t size) const { return at::empty({size}, options_.dtype(at::kByte)); }

  at::Tensor Heads(const Tensor& t, const Group& g) const {
    return at::from_blob(AsMatrix(t.Rows(g.first_row, g.rows)).data,
                         {g.rows, t.cols / shape_.head_dim, shape_.head_dim},
                         {t.stride, shape_.head_dim, 1}, options_.dtype(at::kBFloat16));
  }

  at::Tensor Bounds(const Group& g) const {
    return at::from_blob(table_ + g.first_bound, {g.examples + 1}, options_.dtype(at::kInt));
  }

  at::Tensor LogSums(float* all, const Group& g) const {
    return at::from_blob(all + g.first_row * shape_.heads, {shape_.heads, g.rows},
                         options_.dtype(at::kFloat));
  }

  void CopyOut(const at::Tensor& result, const Tensor& to, const Group& g) const {
    Require(result.size(1) == 1 || result.stride(1) == shape_.head_dim, "heads side by side");
    kernels::CopyRows(
        {static_cast<uint16_t*>(result.data_ptr()), g.rows, to.cols, result.stride(0)},
        AsMatrix(to.Rows(g.first_row, g.rows)), stream_);
    CheckLaunch();
  }

  OpsShape shape_;
  bool deterministic_;
  c10::cuda::CUDAStream stream_;
  at::TensorOptions options_;
  at::Tensor no_random_state_;
  std::vector<Group> groups_;
  int32_t* table_ = nullptr;
};

}  // namespace

std::unique_ptr<PackedAttention> MakeFlashAttention(const OpsShape& shape, bool deterministic,
                                                    cudaStream_t stream) {
  return std::make_unique<FlashAttention>(shape, deterministic, stream);
}

int64_t FlashLibraryBytes(const OpsShape& shape, bool deterministic) {
  return LargeBlockBytes(shape, deterministic) + kSmallBlocks * kUnit;
}

int64_t FlashTableSize(const OpsShape& shape) { return Uploader::Room(2 * shape.max_tokens); }

}  // namespace temper::engine::cuda_ops
