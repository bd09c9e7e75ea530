#include "engine/step/units.h"

#include <algorithm>

namespace temper::engine {
namespace {

std::vector<Stretch> TrainedStretches(const Unit& unit) {
  std::vector<Stretch> stretches;
  bool follows_trained = false;
  for (const Parameter& parameter : unit.parameters) {
    if (parameter.trained) {
      // A gap between two trained parameters holds zeros, and goes with the first.
      if (follows_trained) stretches.back().size = parameter.offset - stretches.back().first;
      if (!follows_trained || stretches.back().decays != parameter.decays()) {
        stretches.push_back({parameter.offset, 0, parameter.decays()});
      }
      stretches.back().size += parameter.size;
    }
    follows_trained = parameter.trained;
  }
  return stretches;
}

}  // namespace

std::vector<UnitShape> UnitShapesOf(const ModelConfig& config, const ModelLayout& layout,
                                    DType dtype) {
  std::vector<UnitShape> shapes;
  shapes.reserve(layout.units.size());
  for (int u = 0; u < std::ssize(layout.units); ++u) {
    const auto role = layout.Replicated(u)         ? UnitShape::kReplicated
                      : u == layout.head_unit      ? UnitShape::kHead
                      : u == layout.embedding_unit ? UnitShape::kEmbedding
                                                   : UnitShape::kLayer;
    shapes.push_back(
        {role, layout.units[u].size, u == layout.small_unit ? DType::kF32 : dtype,
         config.shape.fp8 && role == UnitShape::kLayer,
         config.forward_only ? std::vector<Stretch>() : TrainedStretches(layout.units[u])});
    for (const auto& [offset, rows, cols] : layout.units[u].linears) {
      shapes.back().matrices.push_back({offset, rows, cols});
    }
  }
  return shapes;
}

std::vector<Piece> PiecesOf(const ModelLayout& layout, const Topology& topology) {
  std::vector<Piece> pieces;
  for (int unit = 0; unit < std::ssize(layout.units); ++unit) {
    const int64_t size = layout.units[unit].size;
    const Shard shard = layout.Replicated(unit) ? Shard{0, size, size} : topology.ShardOf(size);
    for (const Parameter& parameter : layout.units[unit].parameters) {
      const int64_t first = std::max(parameter.offset, shard.first);
      const int64_t end = std::min(parameter.offset + parameter.size, shard.first + shard.size);
      if (first >= end) continue;
      pieces.push_back(
          {&parameter, unit, first - parameter.offset, end - first, first - shard.first});
    }
  }
  return pieces;
}

}  // namespace temper::engine
