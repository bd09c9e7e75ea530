#include "engine/tasks/dealer.h"

#include <algorithm>
#include <numeric>

namespace temper::engine {
namespace {

// A GPU's rows have few lengths, since its GEMMs are planned for each.
Dataset::RowShape RowShapeOf(const Engine& engine, bool gpu) {
  const ModelConfig& config = engine.config();
  return {.vocab = config.shape.vocab,
          .multiple = gpu ? 32 : 8,
          .most = engine.plan().rows.tokens,
          .keyed = config.lora && config.lora->dropout > 0};
}

}  // namespace

std::vector<Batch> CutIntoBatches(const Dataset& data, const Packs& packs, int64_t each) {
  std::vector<Batch> batches;
  for (int64_t first = 0; first < std::ssize(packs); first += each) {
    batches.emplace_back(data, Packs(packs.begin() + first,
                                     packs.begin() + std::min(first + each, std::ssize(packs))));
  }
  return batches;
}

std::vector<Batch> EvaluationBatches(const Dataset& data, int64_t pack_tokens, int ranks) {
  return CutIntoBatches(data, PackEpoch(data.lengths(), pack_tokens, 0, 0),
                        int64_t{kScoredAtOnce} * ranks);
}

Deal::Deal(const Table& table, const Dataset& data, const Batch& batch, const Scores* scores)
    : data_(data),
      batch_(batch),
      scores_(scores),
      shape_(RowShapeOf(table.engine, table.gpu)),
      dealt_(DealRows(batch.packs, data.lengths(), table.engine.config().shape.max_tokens,
                      shape_.most, table.rank, table.ranks)) {}

StepWork Deal::Work() const {
  const auto examples = std::ssize(dealt_.order);
  return {.passes = dealt_.passes,
          .pack = [this](int pass) -> std::optional<Pack> {
            if (pass >= std::ssize(dealt_.rows)) return std::nullopt;
            Pack pack = data_.MakePack(dealt_.rows[pass], shape_);
            if (scores_ != nullptr) scores_->AddTo(pack, dealt_.rows[pass]);
            return pack;
          },
          .counts = {batch_.targets, batch_.tokens, examples, batch_.first_targets},
          .sequences = examples* data_.sequences_each(),
          .first_sequence = dealt_.first* data_.sequences_each()};
}

std::vector<int32_t> Deal::OwnExamples() const {
  std::vector<int32_t> examples;
  for (const auto& row : dealt_.rows) examples.insert(examples.end(), row.begin(), row.end());
  return examples;
}

double Deal::Fill() const {
  int64_t tokens = 0;
  int64_t slots = 0;
  for (const auto& row : dealt_.rows) {
    int64_t length = 0;
    for (const int32_t example : row) length += data_.lengths()[example];
    tokens += length;
    slots += shape_.Padded(length);
  }
  return slots == 0 ? 1 : static_cast<double>(tokens) / static_cast<double>(slots);
}

BatchSums Deal::Collect(const StepResult& result) const {
  std::vector<int64_t> places(dealt_.order.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::sort(places, {}, [&](int64_t place) { return dealt_.order[place]; });
  const int64_t each = data_.sequences_each();
  BatchSums sums;
  for (const int64_t place : places) {
    const int32_t example = sums.examples.emplace_back(dealt_.order[place]);
    for (int64_t s = 0; s < each; ++s) {
      const auto [loss, hits] = result.sums[place * each + s];
      const int64_t sequence = example * each + s;
      sums.sequences.push_back({loss, hits, static_cast<double>(data_.CountTargets(sequence)),
                                scores_ != nullptr ? scores_->ReferenceLoss(sequence) : 0});
    }
  }
  return sums;
}

}  // namespace temper::engine
