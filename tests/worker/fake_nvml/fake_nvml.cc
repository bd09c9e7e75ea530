// Stands in for libnvidia-ml.so.1. GPU n is the folder $FAKE_NVML/n, with one file for each figure,
// in NVML's units. A figure with no file is not supported. tests/support/fake_gpus.py writes them.
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include "nvml.h"

struct nvmlDevice_st {
  std::filesystem::path folder;
  bool watched = false;
};

struct nvmlEventSet_st {};

struct nvmlGpmSample_st {
  nvmlDevice_t device = nullptr;
  int order = 0;
};

namespace {

constexpr unsigned kMostGpus = 16;
nvmlDevice_st devices[kMostGpus];
unsigned device_count = 0;
int samples_taken = 0;

template <typename T>
nvmlReturn_t Read(nvmlDevice_t device, const char* figure, T* value) {
  if (std::filesystem::exists(device->folder / "lost")) return NVML_ERROR_GPU_IS_LOST;
  return std::ifstream(device->folder / figure) >> *value ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

const char* FigureOf(unsigned metric) {
  switch (metric) {
    case NVML_GPM_METRIC_SM_UTIL:
      return "sm_active";
    case NVML_GPM_METRIC_SM_OCCUPANCY:
      return "sm_occupancy";
    case NVML_GPM_METRIC_ANY_TENSOR_UTIL:
      return "tensor_active";
    case NVML_GPM_METRIC_DRAM_BW_UTIL:
      return "dram_active";
    default:
      return "unknown";
  }
}

}  // namespace

nvmlReturn_t nvmlInit_v2() {
  const char* root = std::getenv("FAKE_NVML");
  if (root == nullptr) return NVML_ERROR_DRIVER_NOT_LOADED;
  if (std::filesystem::exists(std::filesystem::path(root) / "mismatch")) {
    return NVML_ERROR_LIB_RM_VERSION_MISMATCH;
  }
  for (device_count = 0; device_count < kMostGpus; ++device_count) {
    devices[device_count].folder = std::filesystem::path(root) / std::to_string(device_count);
    if (!std::filesystem::exists(devices[device_count].folder)) break;
  }
  return NVML_SUCCESS;
}

const char* nvmlErrorString(nvmlReturn_t result) {
  if (result == NVML_ERROR_LIB_RM_VERSION_MISMATCH) return "Driver/library version mismatch";
  return result == NVML_ERROR_GPU_IS_LOST ? "GPU is lost" : "Not Supported";
}

nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned length) {
  std::string text;
  const nvmlReturn_t result = Read(&devices[0], "driver", &text);
  std::snprintf(version, length, "%s", text.c_str());
  return result;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int* version) {
  return Read(&devices[0], "cuda", version);
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t* set) {
  *set = new nvmlEventSet_st;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
  delete set;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types,
                                      nvmlEventSet_t) {
  device->watched = (types & nvmlEventTypeXidCriticalError) != 0;
  return NVML_SUCCESS;
}

// An event is delivered once, so its file is removed.
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t, nvmlEventData_t* event, unsigned) {
  for (nvmlDevice_st& device : devices) {
    if (!device.watched || Read(&device, "xid", &event->eventData) != NVML_SUCCESS) continue;
    std::filesystem::remove(device.folder / "xid");
    event->device = &device;
    event->eventType = nvmlEventTypeXidCriticalError;
    return NVML_SUCCESS;
  }
  return NVML_ERROR_TIMEOUT;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  *count = device_count;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  *device = &devices[index];
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned length) {
  std::snprintf(uuid, length, "GPU-fake-%s", device->folder.filename().c_str());
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t, char* name, unsigned length) {
  std::snprintf(name, length, "Fake GPU");
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t* memory) {
  Read(device, "memory_used", &memory->used);
  return Read(device, "memory_total", &memory->total);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  Read(device, "memory_used", &memory->used);
  return Read(device, "memory_total", &memory->total);
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int* major, int* minor) {
  *minor = 0;
  return Read(device, "compute_capability", major);
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned* current, unsigned*) {
  return Read(device, "mig", current);
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t, unsigned long long* errors) {
  const bool corrected = type == NVML_MEMORY_ERROR_TYPE_CORRECTED;
  return Read(device, corrected ? "corrected_errors" : "uncorrected_errors", errors);
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned* count,
                                                     nvmlProcessInfo_t*) {
  const unsigned room = *count;
  const nvmlReturn_t result = Read(device, "processes", count);
  return result == NVML_SUCCESS && *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : result;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t* use) {
  return Read(device, "busy", &use->gpu);
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned* milliwatts) {
  return Read(device, "milliwatts", milliwatts);
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t* heat) {
  return Read(device, "celsius", &heat->temperature);
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device,
                                                    unsigned long long* reasons) {
  return Read(device, "clock_reasons", reasons);
}

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t device, nvmlGpmSupport_t* support) {
  return Read(device, "gpm", &support->isSupportedDevice);
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t* sample) {
  *sample = new nvmlGpmSample_st;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
  delete sample;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample) {
  *sample = {device, ++samples_taken};
  int supported = 0;
  const nvmlReturn_t result = Read(device, "gpm", &supported);
  return result == NVML_SUCCESS && supported == 0 ? NVML_ERROR_NOT_SUPPORTED : result;
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t* request) {
  const nvmlGpmSample_st& older = *request->sample1;
  const nvmlGpmSample_st& newer = *request->sample2;
  if (older.device != newer.device || older.order >= newer.order)
    return NVML_ERROR_INVALID_ARGUMENT;
  for (unsigned i = 0; i < request->numMetrics; ++i) {
    nvmlGpmMetric_t& metric = request->metrics[i];
    metric.nvmlReturn = Read(newer.device, FigureOf(metric.metricId), &metric.value);
  }
  return NVML_SUCCESS;
}
