// Where each of the source's tensors lies in the engine's flat FSDP units.
#ifndef TEMPER_ENGINE_MODEL_PARAMETERS_H_
#define TEMPER_ENGINE_MODEL_PARAMETERS_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "engine/core/tensor.h"
#include "engine/model/config.h"

namespace temper::engine {

// How transformers or PEFT initialises a tensor.
enum class Init : uint8_t { kNormal, kZeros, kOnes, kLogDecay, kUniform };

struct Parameter {
  enum Origin : uint8_t {
    kSource,
    kAdapter,  // LoRA's A or B.
    kStackB,  // LoRA's B of a stack: [matrices, outputs, rank], which PEFT stores in another order.
    kTokenRows,  // The rows of LoraConfig::trained_tokens, which stand in for those of `table`.
  };

  std::string name;
  std::vector<int64_t> shape;
  Init init;
  int64_t offset;  // In its unit.
  int64_t size;
  bool trained = true;
  Origin origin = kSource;
  std::string table;
  bool linear = false;  // The weight of a linear layer, or a table.
  // A stack has a matrix for each expert, whose rows these projections share equally.
  std::vector<std::string> projections;

  bool decays() const { return shape.size() > 1; }
  bool stack() const { return !projections.empty(); }
  std::string module() const { return name.substr(0, name.rfind('.')); }
  // A source may hold a stack as tensors of these names, one after another.
  std::vector<std::string> UnstackedNames() const;
};

// A matrix in a unit, made of one or more adjacent parameters. Empty if the model lacks it, or
// if the unit is.
struct Slot {
  int64_t offset = 0;
  int64_t rows = 0;
  int64_t cols = 0;

  Tensor In(Tensor unit) const {
    return rows == 0 || unit.empty() ? Tensor()
                                     : unit.Cols(offset, rows * cols).Reshaped(rows, cols);
  }
  // In a unit each of whose matrices is transposed.
  Slot Transposed() const { return {offset, cols, rows}; }
};

struct Unit {
  std::vector<Parameter> parameters;  // By offset.
  std::vector<Slot> linears;          // The weight of each LinearSlots.
  int64_t size = 0;

  bool trained() const;
};

// One GEMM, which may serve several of the source's projections.
struct LinearSlots {
  // A projection that has an adapter.
  struct Part {
    int64_t first_output;
    Slot b;
  };

  Slot weight;  // In the layer's own unit, unless it is `narrow`.
  Slot bias;    // In the unit of small parameters.
  Slot a;       // In the unit of narrow matrices: the parts' A, one below the other.
  std::vector<Part> parts;
  bool trained = true;  // Whether any of `weight` is.
  bool narrow = false;  // Whether `weight` is in the unit of narrow matrices.

  bool adapted() const { return !parts.empty(); }
};

// The experts' matrices of one grouped GEMM, one below the other.
struct StackSlots {
  Slot weight;  // In the layer's own unit.
  Slot a, b;    // In the unit of narrow matrices. Empty without an adapter.
  bool trained = true;
};

// Projections that share an input, by name and output width.
using Projections = std::vector<std::pair<std::string, int64_t>>;

// The two units that every rank holds whole, or their gradients.
struct ReplicatedUnits {
  Tensor small;   // fp32: norms, biases, gates, filters and routers.
  Tensor narrow;  // LoRA's matrices, and those that FP8 leaves out.
};

// In the unit of small parameters.
struct SmallMatrix {
  Slot slot;
  bool trained = false;

  Tensor In(const ReplicatedUnits& weights) const { return slot.In(weights.small); }
  Tensor GradientIn(const ReplicatedUnits& gradients) const {
    return trained ? In(gradients) : Tensor();
  }
};

// Adds parameters to a module's own unit and to the two replicated ones. Names follow `prefix`.
class ParameterBuilder {
 public:
  struct Units {
    Unit& own;
    Unit& small;
    Unit& narrow;
    // Small parameters that decay lie before the others, up to here so far.
    int64_t& matrices_end;
    int64_t& tally_count;
  };
  ParameterBuilder(const ModelConfig& config, std::string prefix, Units units)
      : config_(config), prefix_(std::move(prefix)), units_(units) {}

  const ModelConfig& config() const { return config_; }
  const OpsShape& shape() const { return config_.shape; }

  // In the module's own unit, with its bias and its adapters.
  LinearSlots AddLinear(const Projections& projections, int64_t inputs, bool bias);
  // The two halves of that, without a bias.
  LinearSlots AddWeight(const Projections& projections, int64_t inputs);
  void AddAdapters(const Projections& projections, LinearSlots& slots);
  // A matrix for each of the shape's experts, with its adapter.
  StackSlots AddStack(const std::string& name, std::vector<std::string> projections,
                      int64_t outputs, int64_t inputs);

  // In the unit of narrow matrices. The first comes with its adapters.
  LinearSlots AddNarrow(const Projections& projections, int64_t inputs);
  Slot AddTokenRows(const std::string& module, const std::string& table);

  // In the unit of small parameters.
  Slot AddVector(const std::string& name, int64_t size, Init init);
  Slot AddNorm(const std::string& module, int64_t size);
  Slot AddFilter(const std::string& name, int64_t channels, int64_t width);
  SmallMatrix AddSmallMatrix(const std::string& module, int64_t rows, int64_t cols, bool frozen);
  // The same for a linear layer. `lora` gets only its adapter.
  SmallMatrix AddSmallLinear(const std::string& module, int64_t outputs, int64_t inputs,
                             LinearSlots& lora);

  // Not parameters, but room in StepContext::tallies.
  Slot AddTallies(int64_t count);

 private:
  Parameter Describe(const std::string& name, std::vector<int64_t> shape, Init init) const;
  Parameter DescribeLinear(const std::string& module, int64_t outputs, int64_t inputs) const;
  LinearSlots AddWeightTo(Unit& unit, const Projections& projections, int64_t inputs) const;
  SmallMatrix AddSmall(Parameter matrix);

  const ModelConfig& config_;
  const std::string prefix_;
  const Units units_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_MODEL_PARAMETERS_H_
