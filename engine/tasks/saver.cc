#include "engine/tasks/saver.h"

#include <algorithm>
#include <chrono>
#include <format>
#include <memory>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "engine/core/checksum.h"
#include "engine/core/error.h"
#include "engine/core/progress.h"
#include "engine/state/master.h"

namespace temper::engine {
namespace {

// Every rank holds the small parameters and the adapters, and rank 0 saves them.
std::vector<Piece> SavedPieces(const ModelLayout& layout, const Topology& topology) {
  std::vector<Piece> pieces = PiecesOf(layout, topology);
  std::erase_if(pieces, [&](const Piece& piece) {
    return !piece.parameter->trained || (layout.Replicated(piece.unit) && topology.rank != 0);
  });
  return pieces;
}

Manifest::Part DescribePart(const ModelLayout& layout, const Topology& topology) {
  Manifest::Part part{.file = std::format("part-{:05}.safetensors", topology.rank)};
  for (const Piece& piece : SavedPieces(layout, topology)) {
    part.ranges.push_back({piece.parameter->name, piece.first, piece.size});
  }
  return part;
}

std::string PartKey(int step, int rank) { return std::format("saved/{}/{}", step, rank); }

template <typename Save>
auto Saving(int step, const Save& save) {
  try {
    return save();
  } catch (const std::system_error& error) {
    throw Error(OwnerOf(error), Cause::kSave,
                std::format("cannot save the checkpoint of step {}: {}", step, error.what()));
  }
}

}  // namespace

// This rank's state, read in fp32 from a copy in host memory or else from where it lives.
class Saver::Source {
 public:
  Source(Engine& engine, bool copies) : device_(copies ? nullptr : &engine.device()) {
    for (const Piece& piece : SavedPieces(engine.layout(), engine.topology())) {
      AdamState& state = states_.emplace_back(engine.StateOf(piece));
      for (Tensor* tensor :
           {&state.weights, &state.remainders, &state.first_moments, &state.second_moments}) {
        if (tensor->empty() || !copies) continue;
        std::byte* host =
            memory_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(tensor->bytes()))
                .get();
        engine.device().CopyOut(*tensor, host);
        tensor->data = host;
        NoteProgress();
      }
    }
  }

  const std::vector<AdamState>& states() const { return states_; }

  // `remainders` is optional. The result lasts until the next call.
  const void* Floats(Tensor values, Tensor remainders) {
    const void* stored = OnHost(values, buffers_[0]);
    if (values.dtype == DType::kF32) return stored;
    const auto* rest = static_cast<const int16_t*>(OnHost(remainders, buffers_[1]));
    floats_.resize(values.cols);
    for (int64_t i = 0; i < values.cols; ++i) {
      floats_[i] =
          Join({static_cast<const uint16_t*>(stored)[i], rest == nullptr ? int16_t{0} : rest[i]});
    }
    return floats_.data();
  }

 private:
  const void* OnHost(Tensor tensor, std::vector<std::byte>& buffer) const {
    if (tensor.empty() || device_ == nullptr) return tensor.data;
    buffer.resize(tensor.bytes());
    device_->CopyOut(tensor, buffer.data());
    return buffer.data();
  }

  Device* const device_;  // Null once the state is copied.
  std::vector<AdamState> states_;
  std::vector<std::unique_ptr<std::byte[]>> memory_;
  std::array<std::vector<std::byte>, 2> buffers_;
  std::vector<float> floats_;
};

Saver::Saver(Engine& engine, Options options) : engine_(engine), options_(std::move(options)) {
  if (writers() > 1) store_ = Store::Connect(options_.store_address);
}

int Saver::writers() const {
  const auto sharded = std::span(engine_.layout().units).first(engine_.layout().small_unit);
  return std::ranges::any_of(sharded, &Unit::trained) ? engine_.topology().group : 1;
}

fs::path Saver::Staged(int step) const {
  return options_.attempt_dir / std::format("step-{}", step);
}

Saver::~Saver() {
  abandoned_ = true;
  if (pending_.valid()) pending_.wait();
}

void Saver::Start(int step, const EvalHistory& evals) {
  Wait();
  if (engine_.topology().rank >= writers()) return;
  const bool copies = engine_.plan().host_pools[kCheckpoint] > 0;
  auto source = std::make_unique<Source>(engine_, copies);
  std::optional<Manifest::Part> part;
  if (!copies) part = Saving(step, [&] { return WritePart(step, *source); });
  pending_ = std::async(std::launch::async,
                        [this, step, evals, part, source = std::move(source)]() mutable {
                          Saving(step, [&] {
                            if (!part) part = WritePart(step, *std::exchange(source, nullptr));
                            Publish(step, evals, *part);
                          });
                        });
}

void Saver::Check() {
  if (pending_.valid() && pending_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    pending_.get();
  }
}

void Saver::Wait() {
  if (pending_.valid()) pending_.get();
}

void Saver::Publish(int step, const EvalHistory& evals, const Manifest::Part& own) {
  const Topology& topology = engine_.topology();
  if (topology.rank != 0) {
    return store_->Set(PartKey(step, topology.rank), std::format("{} {}", own.bytes, own.checksum));
  }
  const fs::path staged = Staged(step);
  Manifest manifest{step, options_.job, {own}, evals};
  for (int rank = 1; rank < writers(); ++rank) manifest.parts.push_back(AwaitPart(step, rank));
  WriteManifest(staged, manifest);
  options_.attempt->SyncMetrics();
  options_.attempt->PublishCheckpoint(staged, step, options_.keep,
                                      options_.keep_best ? evals.best_step : 0);
  int64_t bytes = 0;
  for (const Manifest::Part& part : manifest.parts) bytes += part.bytes;
  options_.published(step, bytes);
}

Manifest::Part Saver::WritePart(int step, Source& source) const {
  fs::create_directory(Staged(step));
  Manifest::Part part = DescribePart(engine_.layout(), engine_.topology());
  std::vector<StoredTensor> tensors;
  for (const Manifest::Range& range : part.ranges) {
    for (int field = 0; field < kFieldCount; ++field) {
      tensors.push_back({StoredName(field, range.tensor), "F32", {range.size}, range.size * 4});
    }
  }
  File file = File::Create(Staged(step) / part.file);
  Checksum checksum;
  int64_t synced = 0;
  const auto append = [&](const void* data, int64_t bytes) {
    if (abandoned_) throw std::runtime_error("the save was abandoned");
    file.Append(data, bytes);
    checksum.Add(data, bytes);
    part.bytes += bytes;
    // One sync at the end could take long enough to look like a stall.
    if (part.bytes - synced > (int64_t{1} << 30)) {
      file.Sync();
      synced = part.bytes;
    }
    NoteProgress();
  };
  const std::string header = SafetensorsHeader(tensors);
  append(header.data(), std::ssize(header));

  for (const AdamState& all : source.states()) {
    for (const auto field :
         {&AdamState::weights, &AdamState::first_moments, &AdamState::second_moments}) {
      for (int64_t first = 0; first < all.weights.cols; first += kChunkElements) {
        const AdamState chunk =
            Slice(all, first, std::min(kChunkElements, all.weights.cols - first));
        append(
            source.Floats(chunk.*field, field == &AdamState::weights ? chunk.remainders : Tensor()),
            chunk.weights.cols * 4);
      }
    }
  }
  file.Sync();
  part.checksum = checksum.Hex();
  return part;
}

Manifest::Part Saver::AwaitPart(int step, int rank) {
  while (!store_->Has(PartKey(step, rank))) {
    if (abandoned_) throw std::runtime_error("the save was abandoned");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  Topology other = engine_.topology();
  other.rank = rank;
  Manifest::Part part = DescribePart(engine_.layout(), other);
  std::istringstream(store_->Take(PartKey(step, rank))) >> part.bytes >> part.checksum;
  return part;
}

}  // namespace temper::engine
