#include "engine/device/trace.h"

#include <torch/csrc/autograd/profiler_kineto.h>

namespace temper {

void StartGpuTrace() {
  namespace impl = torch::profiler::impl;
  const impl::ProfilerConfig config(impl::ProfilerState::KINETO);
  const std::set<impl::ActivityType> activities = {impl::ActivityType::CUDA};
  torch::autograd::profiler::prepareProfiler(config, activities);
  torch::autograd::profiler::enableProfiler(config, activities);
}

void FinishGpuTrace(const std::string& path) {
  torch::autograd::profiler::disableProfiler()->save(path);
}

}  // namespace temper
