#include "engine/model/parameters.h"

#include <algorithm>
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

bool Unit::trained() const { return std::ranges::any_of(parameters, &Parameter::trained); }

Parameter ParameterBuilder::Describe(const std::string& name, std::vector<int64_t> shape,
                                     Init init) const {
  const int64_t size = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  const bool trained = !config_.lora || config_.lora->Trains(config_.ModuleOf(prefix_ + name));
  return {prefix_ + name, std::move(shape), init, 0, size, trained};
}

LinearSlots ParameterBuilder::AddWeight(const Projections& projections, int64_t inputs) {
  LinearSlots slots{.weight = {units_.own.size, 0, inputs}, .trained = false};
  for (const auto& [name, outputs] : projections) {
    Append(units_.own, Describe(name + ".weight", {outputs, inputs}, Init::kNormal));
    slots.weight.rows += outputs;
    slots.trained |= units_.own.parameters.back().trained;
  }
  return slots;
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

Slot ParameterBuilder::AddNarrow(const Projections& projections, int64_t inputs) {
  Slot slot{units_.narrow.size, 0, inputs};
  for (const auto& [name, outputs] : projections) {
    Append(units_.narrow, Describe(name + ".weight", {outputs, inputs}, Init::kNormal));
    slot.rows += outputs;
  }
  return slot;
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

Slot ParameterBuilder::AddFilter(const std::string& name, int64_t channels, int64_t width) {
  const Slot slot{Align(units_.filters_end), channels, width};
  Append(units_.small, units_.filters_end, Describe(name, {channels, 1, width}, Init::kNormal));
  return slot;
}

}  // namespace temper::engine
