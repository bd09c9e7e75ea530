// From a task's messages to the engine's own types.
#ifndef TEMPER_ENGINE_RANK_SETTINGS_H_
#define TEMPER_ENGINE_RANK_SETTINGS_H_

#include "engine/job/job.h"
#include "engine/tasks/task.h"
#include "temper/v1/rank.pb.h"

namespace temper::engine {

Job JobOf(const v1::RankTask& task);
Diagnostics DiagnosticsOf(const v1::RankTask& task);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_RANK_SETTINGS_H_
