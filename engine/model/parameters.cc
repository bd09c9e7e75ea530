#include "engine/model/parameters.h"

#include <algorithm>
#include <format>
#include <functional>
#include <numeric>

#include "engine/model/lora.h"

namespace temper::engine {
namespace {

// Kernels read 16 bytes at a time.
int64_t Align(int64_t& end) { return end = RoundUp(end, 8); }

void Append(Unit& unit, int64_t& end, Parameter parameter) {
  parameter.offset = end;
  end += parameter.size;
  unit.parameters.insert(
      std::ranges::upper_bound(unit.parameters, parameter.offset, {}, &Parameter::offset),
      std::move(parameter));
}
void Append(Unit& unit, Parameter parameter) { Append(unit, unit.size, std::move(parameter)); }

Parameter OfAdapter(std::string name, int64_t rows, int64_t cols, Init init) {
  return {std::move(name), {rows, cols}, init, 0, rows * cols, true, Parameter::kAdapter};
}

}  // namespace

std::vector<std::string> Parameter::UnstackedNames() const {
  std::vector<std::string> names;
  for (int64_t expert = 0; stack() && expert < shape.front(); ++expert) {
    for (const std::string& projection : projections) {
      names.push_back(std::format("{}.{}.{}.weight", module(), expert, projection));
    }
  }
  return names;
}

bool Unit::trained() const { return std::ranges::any_of(parameters, &Parameter::trained); }

Parameter ParameterBuilder::Describe(const std::string& name, std::vector<int64_t> shape,
                                     Init init) const {
  const int64_t size = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  const bool trained = !config_.lora || config_.lora->Trains(config_.ModuleOf(prefix_ + name));
  return {prefix_ + name, std::move(shape), init, 0, size, trained};
}

Parameter ParameterBuilder::DescribeLinear(const std::string& module, int64_t outputs,
                                           int64_t inputs) const {
  Parameter weight = Describe(module + ".weight", {outputs, inputs}, Init::kNormal);
  weight.linear = true;
  return weight;
}

LinearSlots ParameterBuilder::AddWeightTo(Unit& unit, const Projections& projections,
                                          int64_t inputs) const {
  LinearSlots slots{.weight = {unit.size, 0, inputs}, .trained = false};
  for (const auto& [name, outputs] : projections) {
    Append(unit, DescribeLinear(name, outputs, inputs));
    slots.weight.rows += outputs;
    slots.trained |= unit.parameters.back().trained;
  }
  unit.linears.push_back(slots.weight);
  return slots;
}

LinearSlots ParameterBuilder::AddWeight(const Projections& projections, int64_t inputs) {
  return AddWeightTo(units_.own, projections, inputs);
}

void ParameterBuilder::AddAdapters(const Projections& projections, LinearSlots& slots) {
  if (!config_.lora) return;
  const LoraConfig& lora = *config_.lora;
  Unit& narrow = units_.narrow;
  slots.a = {Align(narrow.size), 0, slots.weight.cols};
  for (const auto& [name, outputs] : projections) {
    const std::string module = config_.ModuleOf(prefix_ + name);
    if (!lora.modules.contains(module)) continue;
    Append(narrow, OfAdapter(LoraAName(module), lora.rank, slots.a.cols, Init::kUniform));
    slots.a.rows += lora.rank;
  }
  int64_t first_output = 0;
  for (const auto& [name, outputs] : projections) {
    if (const std::string module = config_.ModuleOf(prefix_ + name);
        lora.modules.contains(module)) {
      slots.parts.push_back({first_output, {Align(narrow.size), outputs, lora.rank}});
      Append(narrow, OfAdapter(LoraBName(module), outputs, lora.rank, Init::kZeros));
    }
    first_output += outputs;
  }
}

LinearSlots ParameterBuilder::AddLinear(const Projections& projections, int64_t inputs, bool bias) {
  LinearSlots slots = AddWeight(projections, inputs);
  if (bias) {
    slots.bias = {Align(units_.small.size), 1, slots.weight.rows};
    for (const auto& [name, outputs] : projections) {
      Append(units_.small, Describe(name + ".bias", {outputs}, Init::kZeros));
    }
  }
  AddAdapters(projections, slots);
  return slots;
}

StackSlots ParameterBuilder::AddStack(const std::string& name, std::vector<std::string> projections,
                                      int64_t outputs, int64_t inputs) {
  const int64_t count = shape().experts.count;
  Parameter stack = Describe(name, {count, outputs, inputs}, Init::kNormal);
  stack.projections = std::move(projections);
  StackSlots slots{.weight = {units_.own.size, count * outputs, inputs}, .trained = stack.trained};
  Append(units_.own, std::move(stack));

  const std::string target = config_.ModuleOf(prefix_ + name);
  if (!config_.lora || !config_.lora->stacks.contains(target)) return slots;
  const int64_t rank = config_.lora->rank;
  Unit& narrow = units_.narrow;
  slots.a = {Align(narrow.size), count * rank, inputs};
  Append(narrow, OfAdapter(LoraAName(WrapperOf(target)), count * rank, inputs, Init::kUniform));
  slots.b = {Align(narrow.size), count * outputs, rank};
  Parameter b = OfAdapter(LoraBName(WrapperOf(target)), count * outputs, rank, Init::kZeros);
  b.shape = {count, outputs, rank};
  b.origin = Parameter::kStackB;
  Append(narrow, std::move(b));
  return slots;
}

LinearSlots ParameterBuilder::AddNarrow(const Projections& projections, int64_t inputs) {
  Align(units_.narrow.size);
  LinearSlots slots = AddWeightTo(units_.narrow, projections, inputs);
  slots.narrow = true;
  AddAdapters(projections, slots);
  return slots;
}

Slot ParameterBuilder::AddTokenRows(const std::string& module, const std::string& table) {
  const Slot slot{Align(units_.narrow.size), std::ssize(config_.lora.value().trained_tokens),
                  shape().hidden};
  Parameter rows = OfAdapter(TokenRowsName(config_.ModuleOf(prefix_ + module)), slot.rows,
                             slot.cols, Init::kNormal);
  rows.origin = Parameter::kTokenRows;
  rows.table = table;
  Append(units_.narrow, std::move(rows));
  return slot;
}

Slot ParameterBuilder::AddVector(const std::string& name, int64_t size, Init init) {
  const Slot slot{Align(units_.small.size), 1, size};
  Append(units_.small, Describe(name, {size}, init));
  return slot;
}

Slot ParameterBuilder::AddNorm(const std::string& module, int64_t size) {
  return AddVector(module + ".weight", size, shape().norm_offset == 0 ? Init::kOnes : Init::kZeros);
}

SmallMatrix ParameterBuilder::AddSmall(Parameter matrix) {
  const int64_t rows = matrix.shape.front();
  const SmallMatrix added{{Align(units_.matrices_end), rows, matrix.size / rows}, matrix.trained};
  Append(units_.small, units_.matrices_end, std::move(matrix));
  return added;
}

Slot ParameterBuilder::AddFilter(const std::string& name, int64_t channels, int64_t width) {
  return AddSmall(Describe(name, {channels, 1, width}, Init::kNormal)).slot;
}

SmallMatrix ParameterBuilder::AddSmallMatrix(const std::string& module, int64_t rows, int64_t cols,
                                             bool frozen) {
  Parameter matrix = Describe(module + ".weight", {rows, cols}, Init::kNormal);
  matrix.trained &= !frozen;
  return AddSmall(std::move(matrix));
}

SmallMatrix ParameterBuilder::AddSmallLinear(const std::string& module, int64_t outputs,
                                             int64_t inputs, LinearSlots& lora) {
  lora = {.weight = {.cols = inputs}, .trained = false};
  AddAdapters({{module, outputs}}, lora);
  return AddSmall(DescribeLinear(module, outputs, inputs));
}

Slot ParameterBuilder::AddTallies(int64_t count) {
  return {std::exchange(units_.tally_count, units_.tally_count + count), 1, count};
}

}  // namespace temper::engine
