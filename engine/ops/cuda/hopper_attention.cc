#include "engine/ops/cuda/attention.h"
#include "kernels/attention/attention.h"

namespace temper::engine::cuda_ops {
namespace {

class HopperAttention final : public PackedAttention {
 public:
  HopperAttention(const OpsShape& shape, float* scratch, cudaStream_t stream)
      : shape_{static_cast<int>(shape.heads), static_cast<int>(shape.kv_heads),
               static_cast<int>(shape.head_dim)},
        scratch_(scratch),
        stream_(stream) {}

  void SetBounds(std::span<const int32_t> bounds, Uploader& uploader) override {
    const auto add = [&](const kernels::AttentionTable& table) {
      return std::span(uploader.Add(table), table.size());
    };
    query_tiles_ = add(kernels::QueryTiles(shape_, bounds));
    key_tiles_ = add(kernels::KeyTiles(shape_, bounds));
  }

  void Forward(const Qkv& in, Tensor y, float* log_sums) override {
    kernels::Attention(Problem(in, y, log_sums), stream_);
    CheckLaunch();
  }

  void Backward(Tensor dy, const Qkv& in, Tensor y, float* log_sums, const Qkv& d_in) override {
    kernels::AttentionBackward(
        Problem(in, y, log_sums),
        {AsMatrix(dy), AsMatrix(d_in.q), AsMatrix(d_in.k), AsMatrix(d_in.v), scratch_}, stream_);
    CheckLaunch();
  }

 private:
  kernels::AttentionProblem Problem(const Qkv& in, Tensor y, float* log_sums) const {
    return {shape_,         query_tiles_,   key_tiles_,  AsMatrix(in.q),
            AsMatrix(in.k), AsMatrix(in.v), AsMatrix(y), log_sums};
  }

  kernels::AttentionShape shape_;
  float* scratch_;
  cudaStream_t stream_;
  std::span<int32_t> query_tiles_;
  std::span<int32_t> key_tiles_;
};

}  // namespace

bool UsesHopperAttention(const OpsShape& shape, CudaKernels choice) {
  return choice == CudaKernels::kSm90 && kernels::AttentionServes(shape.head_dim);
}

std::unique_ptr<PackedAttention> MakeHopperAttention(const OpsShape& shape, float* scratch,
                                                     cudaStream_t stream) {
  return std::make_unique<HopperAttention>(shape, scratch, stream);
}

int64_t HopperTableSize(const OpsShape& shape) {
  return 2 * Uploader::Room(kernels::MaxAttentionTableSize(shape.max_tokens));
}

}  // namespace temper::engine::cuda_ops
