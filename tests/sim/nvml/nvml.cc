// Enough of NVML for PyTorch to count GPUs without starting CUDA, which would spoil a fork. As the
// real one does, it ignores CUDA_VISIBLE_DEVICES.
#include <strings.h>

#include <cstdio>

#include "../services.h"

namespace {

enum Result { kSuccess = 0, kInvalidArgument = 2, kNotSupported = 3, kNotFound = 6 };

// A device's handle is the address of its index.
constexpr int kIndices[sim::kMostGpus] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

} // namespace

#define ALWAYS(name, result)                                                                       \
    Result name()                                                                                  \
    {                                                                                              \
        return result;                                                                             \
    }

extern "C" {

Result nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = sim::machineGpus();
    return kSuccess;
}

Result nvmlDeviceGetHandleByIndex_v2(unsigned index, const int **device)
{
    if (index >= static_cast<unsigned>(sim::machineGpus()))
        return kInvalidArgument;
    *device = &kIndices[index];
    return kSuccess;
}

Result nvmlDeviceGetHandleByPciBusId_v2(const char *id, const int **device)
{
    for (int index = 0; index < sim::machineGpus(); index++) {
        std::string own = sim::pciBusId(index); // NVML's domains have eight digits, CUDA's four
        if (strcasecmp(id, own.c_str()) == 0 || strcasecmp(id, ("0000" + own).c_str()) == 0)
            return nvmlDeviceGetHandleByIndex_v2(index, device);
    }
    return kNotFound;
}

Result nvmlDeviceGetUUID(const int *device, char *text, unsigned size)
{
    std::snprintf(text, size, "%s", sim::uuidText(*device).c_str());
    return kSuccess;
}

// PyTorch asks when memory runs out. No process's use of a GPU is visible to another.
Result nvmlDeviceGetComputeRunningProcesses(const int *, unsigned *count, void *)
{
    *count = 0;
    return kSuccess;
}

ALWAYS(nvmlInit, kSuccess)
ALWAYS(nvmlInit_v2, kSuccess)
ALWAYS(nvmlShutdown, kSuccess)
// Expandable segments ask about the fabric. An answer left as it was means that there is none.
ALWAYS(nvmlDeviceGetGpuFabricInfoV, kSuccess)
// PyTorch insists that these exist.
ALWAYS(nvmlDeviceGetNvLinkRemoteDeviceType, kNotSupported)
ALWAYS(nvmlDeviceGetNvLinkRemotePciInfo_v2, kNotSupported)
ALWAYS(nvmlSystemGetCudaDriverVersion_v2, kNotSupported)

} // extern "C"
