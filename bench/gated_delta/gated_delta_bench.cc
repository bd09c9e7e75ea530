// Times the gated delta rule against its floor: the time to copy as many bytes as its inputs and
// outputs hold.
//
// usage: gated_delta_bench [REPEATS [all|sm80|hopper]]
// With 0 repeats, for a profiler, each kernel runs once on one pack.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <exception>
#include <functional>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/gated_delta/device.h"
#include "kernels/gated_delta/gated_delta.h"
#include "kernels/seeded_normal.h"

namespace temper::kernels {
namespace {

using gated_delta::Check;
using Lengths = std::vector<int32_t>;
using Memory = std::unique_ptr<void, decltype(&cudaFree)>;

constexpr int64_t kKeyHeads = 16;
constexpr int64_t kDim = 128;

struct Workload {
  const char* name;
  int32_t tokens;
  std::vector<Lengths> packs;  // Padding fills each up.
};

std::vector<Workload> Workloads() {
  return {// Every 20th of the 160 packs that best-fit decreasing makes of the training benchmark's
          // examples, from the fifth on.
          {"workload",
           8192,
           {{3368, 3227, 1594},
            {2274, 2274, 2263, 1374},
            {1912, 1896, 1893, 1889, 599},
            {1588, 1582, 1581, 1580, 1574},
            {1370, 1370, 1367, 1366, 1365, 1354},
            {1214, 1213, 1213, 1206, 1205, 1203, 934},
            {1047, 1047, 1046, 1045, 1044, 1043, 1043, 876},
            {841, 840, 839, 839, 838, 827, 826, 825, 824, 687}}},
          {"8 x 1024", 8192, {Lengths(8, 1024)}},
          {"512 x 16", 8192, {Lengths(512, 16)}},
          {"1 x 32768", 32768, {{32768}}}};
}

Memory Allocate(int64_t bytes) {
  void* memory = nullptr;
  Check(cudaMalloc(&memory, bytes));
  return {memory, &cudaFree};
}

template <typename T>
Memory Upload(const std::vector<T>& values) {
  Memory memory = Allocate(values.size() * sizeof(T));
  Check(cudaMemcpy(memory.get(), values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return memory;
}

// Normal bf16 numbers, which repeat with a prime period. Zeros would draw less power.
Memory Normal(int64_t count) {
  constexpr int64_t kPeriod = 1000003;
  std::vector<uint16_t> bits(std::min(count, kPeriod));
  for (size_t i = 0; i < bits.size(); ++i) {
    bits[i] = std::bit_cast<uint32_t>(SeededNormal(count, i)) >> 16;
  }
  Memory memory = Allocate(count * 2);
  for (int64_t done = 0; done < count; done += kPeriod) {
    Check(cudaMemcpy(static_cast<uint16_t*>(memory.get()) + done, bits.data(),
                     std::min(kPeriod, count - done) * 2, cudaMemcpyHostToDevice));
  }
  return memory;
}

// The mean of back-to-back runs, after one to warm up. With no repeats, the time of that one.
double Milliseconds(int repeats, const std::function<void()>& run) {
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  Check(cudaEventCreate(&start));
  Check(cudaEventCreate(&stop));
  if (repeats > 0) run();
  repeats = std::max(repeats, 1);
  Check(cudaEventRecord(start));
  for (int n = 0; n < repeats; ++n) run();
  Check(cudaEventRecord(stop));
  Check(cudaEventSynchronize(stop));
  float total = 0;
  Check(cudaEventElapsedTime(&total, start, stop));
  Check(cudaEventDestroy(start));
  Check(cudaEventDestroy(stop));
  return total / repeats;
}

// Counts bytes read and bytes written.
double CopyBytesPerMillisecond(int repeats) {
  constexpr int64_t kBytes = int64_t{1} << 29;
  const Memory from = Normal(kBytes / 2);
  const Memory to = Allocate(kBytes);
  return 2 * kBytes / Milliseconds(repeats, [&] {
           Check(cudaMemcpyAsync(to.get(), from.get(), kBytes, cudaMemcpyDeviceToDevice));
         });
}

Memory UploadTable(const GatedDeltaShape& shape, const Lengths& lengths, int& cut_examples) {
  std::vector<int32_t> bounds = {0};
  std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(bounds));
  if (bounds.back() < shape.tokens) bounds.push_back(shape.tokens);
  std::vector<int32_t> table(GatedDeltaTableSize(shape));
  cut_examples = FillGatedDeltaTable(shape, bounds, table);
  return Upload(table);
}

void Time(const Workload& workload, int64_t heads, bool hopper, int repeats,
          double bytes_per_millisecond) {
  const GatedDeltaShape shape{workload.tokens, kKeyHeads, heads, kDim, kDim, hopper};
  const int64_t values = heads * kDim;
  const int64_t width = 2 * kKeyHeads * kDim + values;
  const Memory qkv = Normal(shape.tokens * width);
  const Memory dy = Normal(shape.tokens * values);
  const Memory gates = Normal(shape.tokens * heads * 2);
  const Memory a_log = Upload(std::vector<float>(heads, -3));
  const Memory dt_bias = Upload(std::vector<float>(heads, 0));
  const GatedDeltaInputs in{{qkv.get(), width},
                            {gates.get(), 2 * heads},
                            {static_cast<uint16_t*>(gates.get()) + heads, 2 * heads},
                            static_cast<float*>(a_log.get()),
                            static_cast<float*>(dt_bias.get())};
  const Memory y = Allocate(shape.tokens * values * 2);
  const Memory d_qkv = Allocate(shape.tokens * width * 2);
  const Memory d_gates = Allocate(shape.tokens * heads * 4);
  const Memory d_parameters = Upload(std::vector<float>(2 * heads));
  const GatedDeltaGradients d_in{{d_qkv.get(), width},
                                 {d_gates.get(), 2 * heads},
                                 {static_cast<uint16_t*>(d_gates.get()) + heads, 2 * heads},
                                 static_cast<float*>(d_parameters.get()),
                                 static_cast<float*>(d_parameters.get()) + heads};
  const Memory scratch = Allocate(GatedDeltaScratchBytes(shape));
  const Memory saved = Allocate(GatedDeltaSavedBytes(shape));

  std::printf("%-10s %2ld/%2ld %7s", workload.name, kKeyHeads, heads, hopper ? "Hopper" : "sm_80");
  for (void* saving : {saved.get(), static_cast<void*>(nullptr)}) {
    double forward = 0;
    double backward = 0;
    for (const Lengths& pack : workload.packs) {
      GatedDeltaContext context{.shape = shape, .scratch = scratch.get()};
      const Memory table = UploadTable(shape, pack, context.cut_examples);
      context.table = static_cast<int32_t*>(table.get());
      forward +=
          Milliseconds(repeats, [&] { GatedDeltaForward(context, in, {y.get(), values}, saving); });
      backward += Milliseconds(
          repeats, [&] { GatedDeltaBackward(context, in, {dy.get(), values}, saving, d_in); });
    }
    forward /= workload.packs.size();
    backward /= workload.packs.size();
    std::printf(" %8.3f %8.3f %8.3f", forward, backward, forward + backward);
  }
  std::printf(" %8.3f\n", shape.tokens * (3 * width + 2 * values) * 2 / bytes_per_millisecond);
  std::fflush(stdout);
}

const Workload kOnePack = {"one pack", 8192, {{1214, 1213, 1213, 1206, 1205, 1203, 934}}};

void TimeAll(int repeats, const std::string& kernels) {
  if (repeats < 0 || (kernels != "all" && kernels != "sm80" && kernels != "hopper")) {
    throw std::invalid_argument("usage: gated_delta_bench [REPEATS [all|sm80|hopper]]");
  }
  const double bandwidth = CopyBytesPerMillisecond(repeats);
  std::printf("copy: %.0f GB/s; times in ms\n%51s %26s\n", bandwidth / 1e6, "saving",
              "saving nothing");
  std::printf(
      "packs      heads kernels  forward backward     both  forward backward     both    floor\n");
  const bool has_hopper = gated_delta::CurrentDevice(nullptr).major == 9;
  for (const bool hopper : {false, true}) {
    if (kernels == "all" ? hopper && !has_hopper : hopper != (kernels == "hopper")) continue;
    for (const Workload& workload : repeats == 0 ? std::vector{kOnePack} : Workloads()) {
      for (const int heads : {48, 32, 16}) Time(workload, heads, hopper, repeats, bandwidth);
    }
  }
}

}  // namespace
}  // namespace temper::kernels

int main(int argc, char** argv) try {
  temper::kernels::TimeAll(argc > 1 ? std::stoi(argv[1]) : 20, argc > 2 ? argv[2] : "all");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "gated_delta_bench: %s\n", error.what());
  return 1;
}
