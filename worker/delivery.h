// The task that sends a job's steps to MLflow, and its results to a bucket.
#ifndef TEMPER_WORKER_DELIVERY_H_
#define TEMPER_WORKER_DELIVERY_H_

#include <string>
#include <vector>

#include "common/stages.h"
#include "worker/task.h"

namespace temper {

// Runs `python -m deliver` to its end. Whatever goes wrong is a Delivery's `problem` and no error,
// since it says nothing about the job or this host.
absl::Status Deliver(Task& task, const StageOptions& options);

// The keys, tokens and passwords of S3 and MLflow that the task, or this process, has.
std::vector<std::string> DestinationSecrets(const v1::Task& task);

}  // namespace temper

#endif  // TEMPER_WORKER_DELIVERY_H_
