#ifndef TEMPER_ENGINE_TASKS_SAVER_H_
#define TEMPER_ENGINE_TASKS_SAVER_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <optional>
#include <string>

#include "engine/comm/store.h"
#include "engine/formats/attempt.h"
#include "engine/formats/manifest.h"
#include "engine/step/engine.h"

namespace temper::engine {

// Writes checkpoints in the background, one at a time. Every rank has one and saves at the same
// steps. The ranks that share one copy of the trained state write a file each, and rank 0 publishes
// once all are on disk.
class Saver {
 public:
  struct Options {
    JobIdentity job;
    int keep = 0;
    bool keep_best = false;
    fs::path attempt_dir;
    const Attempt* attempt = nullptr;  // Rank 0's.
    std::string store_address;         // Empty with one rank.
    // Called on rank 0, from the background.
    std::function<void(int step, int64_t bytes)> published;
  };

  Saver(Engine& engine, Options options);
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  // Abandons a save in progress.
  ~Saver();

  // Waits for the save before, copies the state to host memory, and returns. If the plan has no
  // room for that copy, it returns once this rank's file is written.
  void Start(int step, const EvalHistory& evals);
  // Both throw if a save has failed.
  void Check();
  void Wait();

 private:
  class Source;

  int writers() const;
  fs::path Staged(int step) const;
  Manifest::Part WritePart(int step, Source& source) const;
  void Publish(int step, const EvalHistory& evals, const Manifest::Part& own);
  Manifest::Part AwaitPart(int step, int rank);

  Engine& engine_;
  const Options options_;
  std::optional<Store> store_;  // The background's own connection.
  std::atomic<bool> abandoned_ = false;
  std::future<void> pending_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_SAVER_H_
