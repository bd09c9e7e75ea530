// temper-rank: does one task of rank.proto for its worker.
#include <google/protobuf/util/json_util.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "engine/core/error.h"
#include "engine/rank/channel.h"
#include "engine/rank/messages.h"
#include "engine/tasks/export_checkpoint.h"
#include "engine/tasks/trainer.h"

namespace temper::engine {
namespace {

constexpr int kDefaultRehearsalSteps = 10;

// Lets a benchmark set diagnostics for the ranks that a real worker starts.
v1::RankTask WithDiagnostics(v1::RankTask task) {
  const char* json = std::getenv("TEMPER_DIAGNOSTICS");
  if (json != nullptr &&
      !google::protobuf::util::JsonStringToMessage(json, task.mutable_diagnostics()).ok()) {
    throw std::runtime_error("TEMPER_DIAGNOSTICS is not a RankTask.Diagnostics in JSON");
  }
  return task;
}

void Plan(const v1::RankTask& task, Channel& channel) {
  const JobInputs inputs(JobOf(task));
  const JobPlan plan =
      PlanJob(inputs, task.plan().device_memory_bytes(), task.plan().ranks_per_host());
  v1::RankEvent event;
  *event.mutable_planned() = ToMessage(plan, inputs, task.spec());
  channel.Send(event);
}

void RunRehearsal(const v1::RankTask& task, Channel& channel) {
  const JobInputs inputs(JobOf(task));
  const int steps = task.rehearse().steps() > 0 ? task.rehearse().steps() : kDefaultRehearsalSteps;
  v1::RankEvent event;
  *event.mutable_rehearsal() = ToMessage(Rehearse(inputs, steps, channel), inputs.job.ranks);
  channel.Send(event);
}

v1::RankEvent::Finished Run(const v1::RankTask& task, Channel& channel,
                            std::optional<Trainer>& trainer) {
  v1::RankEvent::Finished finished;
  if (task.has_plan()) {
    Plan(task, channel);
  } else if (task.has_rehearse()) {
    RunRehearsal(task, channel);
  } else if (task.has_export_model()) {
    const Exported exported =
        ExportCheckpoint(JobOf(task), task.export_model().step(), task.export_model().dir());
    finished.set_step(exported.step);
    finished.set_exported_step(exported.step);
    *(exported.adapter ? finished.mutable_adapter_dir() : finished.mutable_model_dir()) =
        exported.dir;
  } else {
    const v1::RankTask::Training& train = task.train();
    if (train.rank() < 0 || train.rank() >= train.hosts_size()) {
      throw std::runtime_error("the task does not give this rank a host");
    }
    trainer.emplace(JobOf(task),
                    Placement{train.rank(),
                              {train.hosts().begin(), train.hosts().end()},
                              train.attempt(),
                              train.listen_host(),
                              train.gpu_index()},
                    channel);
    const TrainingResult result = trainer->Run();
    finished.set_step(result.step);
    finished.set_paused(result.paused);
    finished.set_stopped_early(result.stopped_early);
    finished.set_exported_step(result.exported_step);
    finished.set_adapter_dir(result.adapter_dir.string());
    finished.set_model_dir(result.model_dir.string());
  }
  return finished;
}

v1::Failure FailureOf(const std::exception& error) {
  v1::Failure failure;
  failure.set_message(error.what());
  failure.set_kind(dynamic_cast<const PeerError*>(&error) != nullptr ? v1::FAILURE_KIND_PEER
                                                                     : v1::FAILURE_KIND_SYSTEM);
  if (const auto* job_error = dynamic_cast<const JobError*>(&error)) {
    failure.set_kind(v1::FAILURE_KIND_JOB);
    failure.set_field(job_error->field());
  }
  return failure;
}

// Exits without destructors, which could wait for a device or a peer that has hung.
[[noreturn]] void Serve(std::optional<int> socket) {
  Channel channel(socket);
  std::optional<Trainer> trainer;
  v1::RankEvent last;
  try {
    *last.mutable_finished() = Run(WithDiagnostics(channel.Open()), channel, trainer);
  } catch (const std::exception& error) {
    std::cerr << "temper-rank: " << error.what() << '\n';
    *last.mutable_failure() = FailureOf(error);
  }
  channel.Send(last);
  if (last.has_failure() && trainer) trainer->Abandon();
  _exit(last.has_failure() ? 1 : 0);
}

}  // namespace
}  // namespace temper::engine

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  // A write that fails must be an error with a cause, not a signal.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // The listening thread reads stdin while others write stdout.
  std::cin.tie(nullptr);
  const std::vector<std::string> args(argv + 1, argv + argc);
  if (args.size() == 2 && args[0] == "--channel") {
    // Slurm signals every process of a job, and a rank must live to save when its worker asks.
    std::signal(SIGTERM, SIG_IGN);
    temper::engine::Serve(std::stoi(args[1]));
  }
  if (args.size() == 1 && args[0] == "--json") temper::engine::Serve(std::nullopt);
  std::cerr
      << "usage: temper-rank --channel FD | --json\n"
         "temper-worker starts this program. To train on this host, run `temper train JOB`.\n";
  return 2;
}
