// cuBLASLt is column-major, so it sees each of our matrices transposed, and is asked for
// out^T = right^T left^T. Its A is therefore our right operand, and its B our left.
#include "engine/ops/cuda/gemm.h"

#include <cublasLt.h>

#include <array>
#include <map>
#include <span>
#include <string>
#include <utility>

#include "engine/ops/cuda/runtime.h"

namespace temper::engine::cuda_ops {
namespace {

using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Operation = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using Preference = Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

void CheckBlas(cublasStatus_t status, Caller caller = Caller::current()) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLASLt: ") + cublasLtGetStatusString(status) + " in " +
                           caller.function_name());
}

template <typename T>
void Set(const Operation& operation, cublasLtMatmulDescAttributes_t attribute, T value) {
  CheckBlas(cublasLtMatmulDescSetAttribute(operation.get(), attribute,
                                           static_cast<const void*>(&value), sizeof(T)));
}

template <typename T>
void Set(const Preference& preference, cublasLtMatmulPreferenceAttributes_t attribute, T value) {
  CheckBlas(cublasLtMatmulPreferenceSetAttribute(preference.get(), attribute, &value, sizeof(T)));
}

// The largest power of two, up to the 16 bytes that any kernel asks for, that divides each row's
// address.
uint32_t Alignment(const Tensor& t) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(t.data) | (t.stride * SizeOf(t.dtype)) | 16;
  return bits & -bits;
}

const Tensor& AddendOf(const Gemm& p) { return p.addend.empty() ? p.out : p.addend; }

bool InFp8(const Gemm& p) { return p.left_scale != nullptr; }

using Key = std::array<int64_t, 18>;

Key KeyOf(const Gemm& p) {
  return {p.left.rows,
          p.left.cols,
          p.out.cols,
          p.left_transposed,
          p.right_transposed,
          p.left.stride,
          p.right.stride,
          AddendOf(p).stride,
          p.out.stride,
          Alignment(p.left),
          Alignment(p.right),
          Alignment(AddendOf(p)),
          Alignment(p.out),
          static_cast<int64_t>(p.out.dtype),
          p.addend.empty(),
          p.bias == nullptr,
          static_cast<int64_t>(p.left.dtype),
          static_cast<int64_t>(p.right.dtype)};
}

void CheckOperands(const Gemm& p) {
  const auto [rows, depth] =
      p.left_transposed ? std::pair(p.left.cols, p.left.rows) : std::pair(p.left.rows, p.left.cols);
  const auto right = p.right_transposed ? std::pair(p.right.cols, p.right.rows)
                                        : std::pair(p.right.rows, p.right.cols);
  const Tensor& addend = AddendOf(p);
  Require(rows == p.out.rows && right == std::pair(depth, p.out.cols) && addend.rows == rows &&
              addend.cols == p.out.cols,
          "matrices whose sizes agree");
  const auto fits = [&](const Tensor& t) {
    return InFp8(p) ? SizeOf(t.dtype) == 1 : t.dtype == DType::kBF16;
  };
  Require(fits(p.left) && fits(p.right) && addend.dtype == p.out.dtype &&
              (p.out.dtype == DType::kBF16 || p.out.dtype == DType::kF32),
          "bf16 or FP8 operands, and a bf16 or fp32 result");
}

cudaDataType TypeOf(DType dtype) {
  if (dtype == DType::kE4M3) return CUDA_R_8F_E4M3;
  if (dtype == DType::kE5M2) return CUDA_R_8F_E5M2;
  return dtype == DType::kF32 ? CUDA_R_32F : CUDA_R_16BF;
}

Layout LayoutOf(const Tensor& t) {
  cublasLtMatrixLayout_t layout = nullptr;
  CheckBlas(cublasLtMatrixLayoutCreate(&layout, TypeOf(t.dtype), t.cols, t.rows, t.stride));
  return Layout(layout);
}

void SetPointers(const Operation& operation, const Gemm& p) {
  if (p.bias != nullptr) Set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
  if (!InFp8(p)) return;
  Set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, p.right_scale);
  Set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, p.left_scale);
}

Operation OperationOf(const Gemm& p) {
  cublasLtMatmulDesc_t made = nullptr;
  CheckBlas(cublasLtMatmulDescCreate(&made, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  Operation operation(made);
  Set(operation, CUBLASLT_MATMUL_DESC_TRANSA, p.right_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  Set(operation, CUBLASLT_MATMUL_DESC_TRANSB, p.left_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (p.bias != nullptr) Set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  SetPointers(operation, p);
  return operation;
}

Preference PreferenceOf(const Gemm& p) {
  cublasLtMatmulPreference_t made = nullptr;
  CheckBlas(cublasLtMatmulPreferenceCreate(&made));
  Preference preference(made);
  Set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{CublasLt::kWorkspaceBytes});
  // The other ways to join a split sum round its parts to the result's type.
  Set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, Alignment(p.right));
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, Alignment(p.left));
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, Alignment(AddendOf(p)));
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, Alignment(p.out));
  return preference;
}

std::string Sizes(const Tensor& t) {
  return std::to_string(t.rows) + " x " + std::to_string(t.cols);
}

template <typename T>
T Get(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute) {
  T value = {};
  size_t written = 0;
  CheckBlas(
      cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, &value, sizeof(T), &written));
  return value;
}

// cuBLASLt's first choice, with one exception. It likes tiles of 192 x 192 for filling the GPU
// evenly, but at an H100's power limit they are slower than tiles of 128 x 256 in pairs of blocks.
cublasLtMatmulAlgo_t Choose(std::span<const cublasLtMatmulHeuristicResult_t> candidates) {
  const auto tile = [](const auto& c) {
    return Get<uint32_t>(c.algo, CUBLASLT_ALGO_CONFIG_TILE_ID);
  };
  if (tile(candidates[0]) != CUBLASLT_MATMUL_TILE_192x192) return candidates[0].algo;
  for (const auto& candidate : candidates) {
    const auto cluster = Get<uint16_t>(candidate.algo, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID);
    if ((tile(candidate) == CUBLASLT_MATMUL_TILE_128x256 ||
         tile(candidate) == CUBLASLT_MATMUL_TILE_256x128) &&
        (cluster == CUBLASLT_CLUSTER_SHAPE_1x2x1 || cluster == CUBLASLT_CLUSTER_SHAPE_2x1x1)) {
      return candidate.algo;
    }
  }
  return candidates[0].algo;
}

struct Plan {
  Operation operation;
  Layout a, b, c, d;
  cublasLtMatmulAlgo_t algorithm = {};
};

Plan MakePlan(cublasLtHandle_t handle, const Gemm& p) {
  Plan plan = {OperationOf(p), LayoutOf(p.right), LayoutOf(p.left), LayoutOf(AddendOf(p)),
               LayoutOf(p.out)};
  std::array<cublasLtMatmulHeuristicResult_t, 8> candidates = {};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle, plan.operation.get(), plan.a.get(), plan.b.get(), plan.c.get(), plan.d.get(),
      PreferenceOf(p).get(), candidates.size(), candidates.data(), &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) CheckBlas(status);
  if (found == 0) {
    throw std::runtime_error("cuBLASLt has no GEMM of " + Sizes(p.left) + " and " + Sizes(p.right));
  }
  plan.algorithm = Choose(std::span(candidates.data(), found));
  return plan;
}

}  // namespace

struct CublasLt::State {
  void* workspace;
  cudaStream_t stream;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle;
  std::map<Key, Plan> plans;
};

CublasLt::CublasLt(void* workspace, cudaStream_t stream) : state_(new State{workspace, stream}) {
  cublasLtHandle_t handle = nullptr;
  CheckBlas(cublasLtCreate(&handle));
  state_->handle.reset(handle);
}

CublasLt::~CublasLt() = default;

void CublasLt::Run(const Gemm& p) {
  CheckOperands(p);
  if (p.out.empty()) return;
  const Key key = KeyOf(p);
  auto found = state_->plans.find(key);
  if (found == state_->plans.end()) {
    found = state_->plans.emplace(key, MakePlan(state_->handle.get(), p)).first;
  }
  const Plan& plan = found->second;
  SetPointers(plan.operation, p);
  const float alpha = 1;
  const float beta = p.addend.empty() ? 0 : 1;
  CheckBlas(cublasLtMatmul(state_->handle.get(), plan.operation.get(), &alpha, p.right.data,
                           plan.a.get(), p.left.data, plan.b.get(), &beta, AddendOf(p).data,
                           plan.c.get(), p.out.data, plan.d.get(), &plan.algorithm,
                           state_->workspace, kWorkspaceBytes, state_->stream));
}

}  // namespace temper::engine::cuda_ops
