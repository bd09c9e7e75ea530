// The calls that `temper ui` adds to the API.
#ifndef TEMPER_SERVER_VIEWS_H_
#define TEMPER_SERVER_VIEWS_H_

#include "server/cluster.h"

namespace temper {

absl::StatusOr<v1::ListJobStepsResponse> ListJobSteps(Cluster& cluster, Store& store,
                                                      const Caller& caller,
                                                      const v1::ListJobStepsRequest& request);

// A user learns what is free, and nothing of other teams' jobs.
v1::ListWorkersResponse FleetFor(Cluster& cluster, const Caller& caller);

}  // namespace temper

#endif  // TEMPER_SERVER_VIEWS_H_
