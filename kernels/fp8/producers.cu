// The FP8 kernels that work element by element. Blocks loop over tiles of 128 x 128, so that both
// a matrix and its transpose are written in whole cache lines. A thread takes a vector from each of
// four rows, turns their bytes into a word for each column, and passes those through shared memory.
// Blocks claim their tiles, so one that has to wait for an SM behind a collective takes few.
#include "kernels/fp8/quantiser.cuh"
#include "kernels/gates.cuh"

namespace temper::kernels::fp8 {
namespace {

constexpr int kSide = 128;
constexpr int kAcross = kSide / kVector;  // Threads.
constexpr int kRows = 4;                  // A thread's at a time.
constexpr int kRowsAtOnce = kBlock / kAcross * kRows;

using Activations = Quantiser<Format::kE4M3>;
using Gradients = Quantiser<Format::kE5M2>;

// A tile's transpose. Words are swizzled to spare the banks.
class TurnedTile {
 public:
  // Rows `row` to row + 3 of the four columns from `col` on.
  __device__ void Put(int row, int col, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    const uint4 columns = TurnBytes(a, b, c, d);
    const int word = row / kRows ^ col / kVector * 2;
    words_[col][word] = columns.x;
    words_[col + 1][word] = columns.y;
    words_[col + 2][word] = columns.z;
    words_[col + 3][word] = columns.w;
  }

  __device__ void Store(const Forms& to, int first_row, int first_col) const {
    constexpr int kParts = kSide / sizeof(uint4);
    const int part = threadIdx.x % kParts;
    const int row = first_row + part * sizeof(uint4);
#pragma unroll
    for (int i = 0; i < kSide; i += kBlock / kParts) {
      const int col = i + threadIdx.x / kParts;
      const uint4 x = reinterpret_cast<const uint4*>(words_[col])[part ^ col / (2 * kVector)];
      if (row < to.plain.rows && first_col + col < to.plain.cols) {
        *At<uint4>(to.transposed, first_col + col, row) =
            col / kVector % 2 == 0 ? x : uint4{x.z, x.w, x.x, x.y};
      }
    }
  }

 private:
  alignas(16) uint32_t words_[kSide][kSide / kRows];
};

struct Rounded {
  uint4 plain;
  uint2 bytes;
};

template <typename Quantiser>
__device__ Rounded RoundTwice(const Floats& x, Quantiser& quantiser) {
  const uint4 plain = Pack(x);
  return {plain, quantiser.Round(plain)};
}

// Matrices of equal size.
template <int kCount>
struct Outputs {
  Forms forms[kCount];
};

// fetch(inside, row, col) loads what one vector of each output needs, or gives zeros if it is not
// inside. compute(inputs, results) makes those vectors; whole warps call it. Without
// `search`, there is a block for each tile.
template <int kCount, typename Fetch, typename Compute>
__device__ void WriteTiles(const Outputs<kCount>& outputs, Search* search, Fetch fetch,
                           Compute compute) {
  __shared__ unsigned claimed[2];
  extern __shared__ uint4 memory[];
  auto* turned = reinterpret_cast<TurnedTile*>(memory);
  const int rows = outputs.forms[0].plain.rows;
  const int cols = outputs.forms[0].plain.cols;
  const unsigned across = DivideUp(cols, kSide);
  const int tile_col = threadIdx.x % kAcross * kVector;
  const unsigned tiles = DivideUp(rows, kSide) * across;
  for (unsigned tile = blockIdx.x, turn = 0; tile < tiles; tile = claimed[turn], turn ^= 1) {
    // There is one claim for each tile, so the last resets the counter.
    const unsigned claim = search && threadIdx.x == 0 ? atomicInc(&search->claims, tiles - 1) : 0;
    const int first_row = tile / across * kSide;
    const int first_col = tile % across * kSide;
    const int col = first_col + tile_col;
#pragma unroll 1
    for (int tile_row = threadIdx.x / kAcross * kRows; tile_row < kSide; tile_row += kRowsAtOnce) {
      const int row = first_row + tile_row;
      const bool inside = row < rows && col < cols;
      decltype(fetch(inside, row, col)) inputs[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) inputs[r] = fetch(inside, row + r, col);
      Rounded results[kRows][kCount];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        compute(inputs[r], results[r]);
#pragma unroll
        for (int o = 0; o < kCount; ++o) {
          const Forms& to = outputs.forms[o];
          if (inside && to.plain.data) *Address(to.plain, row + r, col) = results[r][o].plain;
          if (inside && to.values.data) *At(to.values, row + r, col) = results[r][o].bytes;
        }
      }
#pragma unroll
      for (int o = 0; o < kCount; ++o) {
        if (!outputs.forms[o].transposed.data) continue;
        const auto bytes = [&](int r) { return results[r][o].bytes; };
        turned[o].Put(tile_row, tile_col, bytes(0).x, bytes(1).x, bytes(2).x, bytes(3).x);
        turned[o].Put(tile_row, tile_col + 4, bytes(0).y, bytes(1).y, bytes(2).y, bytes(3).y);
      }
    }
    if (threadIdx.x == 0) claimed[turn] = gridDim.x + claim;
    __syncthreads();
    bool turns = false;
#pragma unroll
    for (int o = 0; o < kCount; ++o) {
      if (!outputs.forms[o].transposed.data) continue;
      turned[o].Store(outputs.forms[o], first_row, first_col);
      turns = true;
    }
    if (turns) __syncthreads();
  }
}

struct TwoVectors {
  uint4 first, second;
};

template <Format kFormat>
__global__ void __launch_bounds__(kBlock)
    QuantiseKernel(Outputs<1> out, Matrix x, Attempt attempt) {
  FollowPrevious();
  if (attempt.needless()) return;
  Quantiser<kFormat> quantiser(out.forms[0].scale);
  WriteTiles(
      out, attempt.search,
      [&](bool inside, int row, int col) { return LoadIf(inside, x, row, col); },
      [&](uint4 bits, Rounded* results) { results[0] = {bits, quantiser.Round(bits)}; });
  attempt.End(quantiser);
}

__global__ void __launch_bounds__(kBlock) TransposeKernel(Outputs<1> out, Bytes x) {
  FollowPrevious();
  WriteTiles(
      out, nullptr,
      [&](bool inside, int row, int col) { return inside ? *At(x, row, col) : uint2{}; },
      [&](uint2 bytes, Rounded* results) { results[0] = {{}, bytes}; });
}

__global__ void __launch_bounds__(kBlock, 3)
    GatedRmsNormKernel(Outputs<1> out, Matrix x, Matrix gate, NormScale scale, Attempt attempt) {
  FollowPrevious();
  static_assert(kGatedNormDim == kSide);
  if (attempt.needless()) return;
  Activations quantiser(out.forms[0].scale);
  const Floats factors = LoadScale(scale, threadIdx.x % kAcross * kVector);
  WriteTiles(
      out, attempt.search,
      [&](bool inside, int row, int col) {
        return TwoVectors{LoadIf(inside, x, row, col), LoadIf(inside, gate, row, col)};
      },
      [&](const TwoVectors& in, Rounded* results) {
        const Floats head = Unpack(in.first);
        const float r = rsqrtf(WarpSum(SumOfSquares(head), kAcross) / kSide + scale.epsilon);
        results[0] = RoundTwice(GatedNormOf(head, r, factors, Unpack(in.second)), quantiser);
      });
  attempt.End(quantiser);
}

__global__ void __launch_bounds__(kBlock, 3)
    AttentionGateKernel(Outputs<1> out, Matrix x, Matrix projected, int head_dim, Attempt attempt) {
  FollowPrevious();
  if (attempt.needless()) return;
  Activations quantiser(out.forms[0].scale);
  WriteTiles(
      out, attempt.search,
      [&](bool inside, int row, int col) {
        return TwoVectors{LoadIf(inside, x, row, col),
                          LoadIf(inside, projected, row, GateColumn(col, head_dim))};
      },
      [&](const TwoVectors& in, Rounded* results) {
        results[0] = RoundTwice(AttentionGateOf(Unpack(in.first), Unpack(in.second)), quantiser);
      });
  attempt.End(quantiser);
}

// The outputs of both passes are y, the gate's half and up's half.
__global__ void __launch_bounds__(kBlock, 3)
    SwiGluKernel(Outputs<3> out, Matrix gate_up, Attempt attempt) {
  FollowPrevious();
  if (attempt.needless()) return;
  Activations of_y(out.forms[0].scale), of_gate_up(out.forms[1].scale);
  WriteTiles(
      out, attempt.search,
      [&](bool inside, int row, int col) {
        return TwoVectors{LoadIf(inside, gate_up, row, col),
                          LoadIf(inside, gate_up, row, gate_up.cols / 2 + col)};
      },
      [&](const TwoVectors& in, Rounded* results) {
        results[0] = RoundTwice(SwiGluOf(Unpack(in.first), Unpack(in.second)), of_y);
        results[1] = {in.first, of_gate_up.Round(in.first)};
        results[2] = {in.second, of_gate_up.Round(in.second)};
      });
  attempt.End(of_y, of_gate_up);
}

__global__ void __launch_bounds__(kBlock, 3)
    SwiGluBackwardKernel(Outputs<3> out, Matrix dy, Forms gate_up, Attempt attempt) {
  FollowPrevious();
  if (attempt.needless()) return;
  struct Inputs {
    uint4 dy;
    uint2 gate, up;
  };
  Activations of_y(out.forms[0].scale);
  Gradients of_gradients(out.forms[1].scale);
  const float scale = *gate_up.scale;
  WriteTiles(
      out, attempt.search,
      [&](bool inside, int row, int col) {
        if (!inside) return Inputs{};
        return Inputs{LoadIf(dy.data != nullptr, dy, row, col), *At(gate_up.values, row, col),
                      *At(gate_up.values, row, dy.cols + col)};
      },
      [&](const Inputs& in, Rounded* results) {
        const SwiGluGradients made(Unpack(in.dy), WidenE4M3(in.gate, scale),
                                   WidenE4M3(in.up, scale));
        results[0] = RoundTwice(made.y, of_y);
        results[1] = RoundTwice(made.d_gate, of_gradients);
        results[2] = RoundTwice(made.d_up, of_gradients);
      });
  attempt.End(of_y, of_gradients);
}

unsigned TilesOf(const Matrix& m) { return DivideUp(m.rows, kSide) * DivideUp(m.cols, kSide); }

template <int kCount, typename Kernel, typename... Arguments>
void LaunchOnTiles(Kernel kernel, cudaStream_t stream, const Outputs<kCount>& out,
                   Arguments... arguments) {
  const bool turns = std::ranges::any_of(out.forms, [](auto& f) { return f.transposed.data; });
  const int bytes = turns ? kCount * sizeof(TurnedTile) : 0;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       kCount * sizeof(TurnedTile));
  const unsigned tiles = TilesOf(out.forms[0].plain);
  Launch(kernel, {ResidentBlocks(kernel, kBlock, tiles, bytes), kBlock, stream, bytes}, out,
         arguments...);
}

template <typename Kernel, typename... Arguments>
void LaunchTwice(Kernel kernel, const Queue& queue, Arguments... arguments) {
  for (const bool second : {false, true}) {
    LaunchOnTiles(kernel, queue.stream, arguments..., Attempt{queue.search, second});
  }
}

Forms WithoutPlain(Forms x) {
  x.plain.data = nullptr;
  return x;
}

Outputs<3> SwiGluOutputs(const Forms& y, Forms gate) {
  const int64_t cols = gate.plain.cols /= 2;
  Forms up = gate;
  if (up.plain.data) up.plain.data += cols;
  if (up.values.data) up.values.data += cols;
  if (up.transposed.data) up.transposed.data += cols * up.transposed.stride;
  return {{y, gate, up}};
}

auto QuantiseKernelFor(Format format) {
  return format == Format::kE4M3 ? QuantiseKernel<Format::kE4M3> : QuantiseKernel<Format::kE5M2>;
}

}  // namespace

void Quantise(Forms x, Format format, Queue queue) {
  LaunchTwice(QuantiseKernelFor(format), queue, Outputs<1>{{WithoutPlain(x)}}, x.plain);
}

void QuantiseIfMissed(Forms x, Format format, Queue queue) {
  LaunchOnTiles(QuantiseKernelFor(format), queue.stream, Outputs<1>{{WithoutPlain(x)}}, x.plain,
                Attempt{queue.search, true});
}

void Transpose(Forms x, cudaStream_t stream) {
  Outputs<1> out = {{WithoutPlain(x)}};
  out.forms[0].values = {};
  Launch(TransposeKernel, {TilesOf(x.plain), kBlock, stream, sizeof(TurnedTile)}, out, x.values);
}

void GatedRmsNorm(Matrix x, Matrix gate, NormScale scale, Forms y, Queue queue) {
  LaunchTwice(GatedRmsNormKernel, queue, Outputs<1>{{y}}, x, gate, scale);
}

void AttentionGate(Matrix x, Matrix projected, int head_dim, Forms y, Queue queue) {
  LaunchTwice(AttentionGateKernel, queue, Outputs<1>{{y}}, x, projected, head_dim);
}

void SwiGlu(Forms gate_up, Forms y, Queue queue) {
  LaunchTwice(SwiGluKernel, queue, SwiGluOutputs(y, WithoutPlain(gate_up)), gate_up.plain);
}

void SwiGluIfMissed(Forms gate_up, Forms y, Queue queue) {
  LaunchOnTiles(SwiGluKernel, queue.stream, SwiGluOutputs(y, WithoutPlain(gate_up)), gate_up.plain,
                Attempt{queue.search, true, kSecondScale});
  LaunchOnTiles(SwiGluKernel, queue.stream, Outputs<3>{{y}}, gate_up.plain,
                Attempt{queue.search, true});
}

void SwiGluOfValuesIfMissed(Forms gate_up, Forms y, Queue queue) {
  y = WithoutPlain(y);
  LaunchOnTiles(SwiGluBackwardKernel, queue.stream, Outputs<3>{{y}}, y.plain, gate_up,
                Attempt{queue.search, true});
}

void SwiGluBackward(Forms dy, Forms gate_up, Forms d_gate_up, Queue queue) {
  if (dy.scale == nullptr) {
    LaunchOnTiles(SwiGluBackwardKernel, queue.stream, SwiGluOutputs(dy, d_gate_up), dy.plain,
                  gate_up, Attempt{queue.search, false});
    return QuantiseIfMissed(d_gate_up, Format::kE5M2, queue);
  }
  LaunchTwice(SwiGluBackwardKernel, queue, SwiGluOutputs(WithoutPlain(dy), d_gate_up), dy.plain,
              gate_up);
}

}  // namespace temper::kernels::fp8
