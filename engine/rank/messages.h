// Between the protocol's messages and the engine's own types.
#ifndef TEMPER_ENGINE_RANK_MESSAGES_H_
#define TEMPER_ENGINE_RANK_MESSAGES_H_

#include "engine/job/job.h"
#include "engine/tasks/job_plan.h"
#include "engine/tasks/rehearsal.h"
#include "engine/tasks/supervisor.h"
#include "temper/v1/rank.pb.h"

namespace temper::engine {

Job JobOf(const v1::RankTask& task);

v1::StepMetrics ToMessage(const StepRecord& step);
v1::RankEvent::Started ToMessage(const StartRecord& start);
v1::Profile ToMessage(const Profile& profile);
v1::Rehearsal ToMessage(const Rehearsal& rehearsal, int ranks);
v1::RankEvent::Planned ToMessage(const JobPlan& plan, const JobInputs& inputs, v1::JobSpec spec);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_RANK_MESSAGES_H_
