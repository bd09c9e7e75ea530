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
#include "engine/core/progress.h"
#include "engine/state/master.h"

namespace temper::engine {
namespace {

// Every rank holds the small parameters and the adapters, and rank 0 saves them.
std::vector<Piece> SavedPieces(const ParameterLayout& layout, const Topology& topology) {
  std::vector<Piece> pieces = PiecesOf(layout, topology);
  std::erase_if(pieces, [&](const Piece& piece) {
    return !layout.units[piece.unit].trained || (layout.Whole(piece.unit) && topology.rank != 0);
  });
  return pieces;
}

Manifest::Part DescribePart(const ParameterLayout& layout, const Topology& topology) {
  Manifest::Part part{.file = std::format("part-{:05}.safetensors", topology.rank)};
  for (const Piece& piece : SavedPieces(layout, topology)) {
    part.ranges.push_back({piece.parameter->name, piece.first, piece.size});
  }
  return part;
}

std::string PartKey(int step, int rank) { return std::format("saved/{}/{}", step, rank); }

}  // namespace

// This rank's state in host memory, as the device holds it.
struct Saver::Snapshot {
  explicit Snapshot(Engine& engine) {
    for (const Piece& piece : SavedPieces(engine.layout(), engine.topology())) {
      AdamState& state = states.emplace_back(engine.StateOf(piece));
      for (Tensor* tensor :
           {&state.weights, &state.remainders, &state.first_moments, &state.second_moments}) {
        if (tensor->empty()) continue;
        std::byte* host =
            memory.emplace_back(std::make_unique_for_overwrite<std::byte[]>(tensor->bytes())).get();
        engine.device().CopyOut(*tensor, host);
        tensor->data = host;
        NoteProgress();
      }
    }
  }

  std::vector<AdamState> states;
  std::vector<std::unique_ptr<std::byte[]>> memory;
};

Saver::Saver(Engine& engine, Options options) : engine_(engine), options_(std::move(options)) {
  if (writers() > 1) store_ = Store::Connect(options_.store_address);
}

int Saver::writers() const { return engine_.layout().frozen() ? 1 : engine_.topology().group; }

Saver::~Saver() {
  abandoned_ = true;
  if (pending_.valid()) pending_.wait();
}

void Saver::Start(int step, const EvalHistory& evals) {
  Wait();
  if (engine_.topology().rank >= writers()) return;
  auto snapshot = std::make_unique<Snapshot>(engine_);
  pending_ =
      std::async(std::launch::async, [this, step, evals, snapshot = std::move(snapshot)]() mutable {
        try {
          Save(step, evals, *std::exchange(snapshot, nullptr));
        } catch (const std::system_error& error) {
          throw std::runtime_error(
              std::format("cannot save the checkpoint of step {}: {}", step, error.what()));
        }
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

void Saver::Save(int step, const EvalHistory& evals, const Snapshot& snapshot) {
  const Topology& topology = engine_.topology();
  const fs::path staged = options_.attempt_dir / std::format("step-{}", step);
  fs::create_directory(staged);
  Manifest manifest{step, options_.job, {WritePart(staged, snapshot)}, evals};
  if (topology.rank != 0) {
    const Manifest::Part& part = manifest.parts.front();
    return store_->Set(PartKey(step, topology.rank),
                       std::format("{} {}", part.bytes, part.checksum));
  }
  for (int rank = 1; rank < writers(); ++rank) manifest.parts.push_back(AwaitPart(step, rank));
  WriteManifest(staged, manifest);
  options_.attempt->SyncMetrics();
  options_.attempt->PublishCheckpoint(staged, step, options_.keep,
                                      options_.keep_best ? evals.best_step : 0);
  int64_t bytes = 0;
  for (const Manifest::Part& part : manifest.parts) bytes += part.bytes;
  options_.published(step, bytes);
}

Manifest::Part Saver::WritePart(const fs::path& dir, const Snapshot& snapshot) const {
  Manifest::Part part = DescribePart(engine_.layout(), engine_.topology());
  std::vector<StoredTensor> tensors;
  for (const Manifest::Range& range : part.ranges) {
    for (int field = 0; field < kFieldCount; ++field) {
      tensors.push_back({StoredName(field, range.tensor), "F32", {range.size}, range.size * 4});
    }
  }
  File file = File::Create(dir / part.file);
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

  std::vector<float> masters;
  for (const AdamState& state : snapshot.states) {
    for (const Tensor& field : {state.weights, state.first_moments, state.second_moments}) {
      for (int64_t first = 0; first < field.cols; first += kChunkElements) {
        const Tensor chunk = field.Cols(first, std::min(kChunkElements, field.cols - first));
        if (chunk.dtype == DType::kF32) {
          append(chunk.data, chunk.bytes());
          continue;
        }
        masters.resize(chunk.cols);
        for (int64_t i = 0; i < chunk.cols; ++i) {
          masters[i] = Join({chunk.as<uint16_t>()[i], state.remainders.as<int16_t>()[first + i]});
        }
        append(masters.data(), chunk.cols * 4);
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
