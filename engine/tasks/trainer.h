#ifndef TEMPER_ENGINE_TASKS_TRAINER_H_
#define TEMPER_ENGINE_TASKS_TRAINER_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/formats/output_folder.h"
#include "engine/job/job.h"
#include "engine/tasks/saver.h"
#include "engine/tasks/stepper.h"
#include "engine/tasks/supervisor.h"

namespace temper::engine {

// rank.proto's Training says what these mean.
struct Placement {
  int rank = 0;
  std::vector<std::string> hosts;
  int attempt = 0;
  std::string listen_host;
  int gpu_index = 0;
};

struct TrainingResult {
  int step = 0;
  bool paused = false;
  bool stopped_early = false;
  int exported_step = 0;
  // Empty where there is none.
  fs::path model_dir;
  fs::path adapter_dir;
};

// One rank's part in one attempt: join the others, resume or start, train, save and export.
// What it acquires stays until it is destroyed, so that a failure can be reported before the
// other ranks lose this one.
class Trainer {
 public:
  Trainer(Job job, Placement placement, Supervisor& supervisor);

  TrainingResult Run();
  // After a failure, removes what was half written.
  void Abandon();

 private:
  bool leads() const { return placement_.rank == 0; }

  void Join();
  void Claim();
  void Allocate();
  void Load();
  std::optional<std::string> DamageOf(const fs::path& checkpoint);
  void Announce();
  void Train();
  Stepper::Outcome TracedStep(Stepper& stepper, const Batch& batch, bool wants_save);
  void Export();
  void Leave();

  bool OutOfPatience() const;
  bool Finished() const { return done_ == inputs_.batches.steps() || OutOfPatience(); }
  int ExportedStep() const { return job_.keep_best ? evals_.best_step : done_; }

  // Every rank calls these at the same point.
  std::vector<std::string> FromAll(const std::string& value);
  std::string FromLeader(const std::string& value) { return FromAll(value).front(); }

  JobInputs inputs_;
  const Job& job_;
  const Placement placement_;
  Supervisor& supervisor_;
  const OutputFolder folder_;
  const JobRecord record_;

  std::optional<Store> store_;
  int exchanges_ = 0;
  std::optional<Attempt> attempt_;
  MemoryPlan plan_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Communicator> communicator_;
  std::optional<Engine> engine_;
  std::optional<Saver> saver_;
  int done_ = 0;  // Steps.
  EvalHistory evals_;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_TASKS_TRAINER_H_
