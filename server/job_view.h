// Jobs as the API shows them. Records hold reasons as data, and this is where they become prose.
#ifndef TEMPER_SERVER_JOB_VIEW_H_
#define TEMPER_SERVER_JOB_VIEW_H_

#include "server/job_table.h"

namespace temper {

v1::Job View(const JobEntry& entry);
// An event without detail that gives the job's state now.
v1::JobEvent StatusEvent(const JobEntry& entry);

}  // namespace temper

#endif  // TEMPER_SERVER_JOB_VIEW_H_
