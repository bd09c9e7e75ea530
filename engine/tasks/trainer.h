#ifndef TEMPER_ENGINE_TASKS_TRAINER_H_
#define TEMPER_ENGINE_TASKS_TRAINER_H_

#include <optional>
#include <string>
#include <vector>

#include "engine/formats/attempt.h"
#include "engine/tasks/export.h"
#include "engine/tasks/runner.h"
#include "engine/tasks/saver.h"
#include "engine/tasks/scorer.h"
#include "engine/tasks/stepper.h"

namespace temper::engine {

// rank.proto's Finished says what these mean.
struct TrainingResult {
  int step = 0;
  bool paused = false;
  bool stopped_early = false;
  int exported_step = 0;
  std::optional<double> exported_eval_loss;
  // Empty where there is none.
  fs::path model_dir;
  fs::path adapter_dir;
  std::vector<CheckpointInfo> checkpoints;
};

// One rank's part in one attempt: resume or start, train, release the device, save and export.
class Trainer {
 public:
  explicit Trainer(Runner& runner);

  TrainingResult Run();
  // After a failure, removes what was half written.
  void Abandon();

 private:
  bool leads() const { return runner_.seat().rank == 0; }
  fs::path AttemptDir() const { return folder_.AttemptDir(inputs_.Record(runner_.seat().attempt)); }

  void Claim();
  // The newest that is whole, if any.
  std::optional<CheckpointReader> FindCheckpoint();
  // Returns false if it was told to pause while scoring.
  bool ScoreAndLoad();
  void Announce();
  void Train();
  Stepper::Outcome TracedStep(Stepper& stepper, const Batch& batch, bool wants_save);
  void PublishProfile(ProfileFacts facts);
  // Takes what the last step leaves to host memory or to disk, releases the device, and writes.
  void End();
  TrainedWeights WeightsToExport(int step);
  void Export();
  TrainingResult Result() const;

  bool OutOfPatience() const;
  bool Trained() const { return done_ > (resumed_ ? resumed_->manifest().step : 0); }
  int StepToExport() const { return job_.keep_best ? evals_.best_step : done_; }
  bool Finished() const { return done_ == inputs_.batches.steps() || OutOfPatience(); }

  Runner& runner_;
  JobInputs& inputs_;
  const Job& job_;
  Supervisor& supervisor_;
  const OutputFolder folder_;

  std::optional<Attempt> attempt_;
  std::optional<Scorer> scorer_;
  std::optional<Saver> saver_;
  std::optional<CheckpointReader> resumed_;
  int done_ = 0;  // Steps.
  int exported_step_ = 0;
  EvalHistory evals_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_TRAINER_H_
