#include "engine/device/trace.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/profiler_kineto.h>

namespace temper::engine {

void StartTrace(bool gpu) {
  namespace impl = torch::profiler::impl;
  const impl::ProfilerConfig config(impl::ProfilerState::KINETO);
  std::set<impl::ActivityType> activities = {impl::ActivityType::CPU};
  if (gpu) activities.insert(impl::ActivityType::CUDA);
  torch::autograd::profiler::prepareProfiler(config, activities);
  torch::autograd::profiler::enableProfiler(config, activities);
}

void FinishTrace(const std::string& path) {
  torch::autograd::profiler::disableProfiler()->save(path);
}

TraceScope::TraceScope(const char* name) {
  if (!at::hasCallbacks()) return;
  record_ = std::make_unique<at::RecordFunction>(at::RecordScope::USER_SCOPE);
  if (record_->isActive()) record_->before(name);
}

TraceScope::~TraceScope() = default;

}  // namespace temper::engine
