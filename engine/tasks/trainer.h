#ifndef TEMPER_ENGINE_TASKS_TRAINER_H_
#define TEMPER_ENGINE_TASKS_TRAINER_H_

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "engine/formats/attempt.h"
#include "engine/tasks/saver.h"
#include "engine/tasks/stepper.h"
#include "engine/tasks/supervisor.h"
#include "engine/tasks/team.h"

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

// One rank's part in one attempt: join the others, resume or start, train, save and export.
// What it acquires stays until it is destroyed, so that a failure can be reported before the
// other ranks lose this one.
class Trainer {
 public:
  Trainer(Job job, Seat seat, Diagnostics diagnostics, Supervisor& supervisor);

  TrainingResult Run();
  // After a failure, removes what was half written.
  void Abandon();

 private:
  bool leads() const { return seat_.rank == 0; }

  void Claim();
  void Allocate();
  void Load();
  // A reader, or what is damaged.
  std::variant<CheckpointReader, std::string> Verified(const fs::path& checkpoint);
  void Announce();
  void Train();
  Stepper::Outcome TracedStep(Stepper& stepper, const Batch& batch, bool wants_save);
  void Export();
  TrainingResult Result() const;

  bool OutOfPatience() const;
  bool Finished() const { return done_ == inputs_.batches.steps() || OutOfPatience(); }

  JobInputs inputs_;
  const Job& job_;
  const Seat seat_;
  const Diagnostics diagnostics_;
  Supervisor& supervisor_;
  const OutputFolder folder_;
  const std::shared_ptr<const Objective> objective_;

  std::optional<Team> team_;
  std::optional<Attempt> attempt_;
  Plan plan_;
  std::optional<Engine> engine_;
  std::optional<Saver> saver_;
  int done_ = 0;  // Steps.
  int exported_step_ = 0;
  EvalHistory evals_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_TRAINER_H_
