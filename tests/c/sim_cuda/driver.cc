// Devices, contexts and the driver's lock.
#include <cstdlib>
#include <mutex>
#include <utility>

#include "internal.h"

namespace sim {
namespace {

std::mutex driverLock;
int contexts[kDevices];
thread_local int contextDepth;
thread_local int captureMode;

} // namespace

bool settingIs(const char *name, std::string_view value)
{
    const char *found = std::getenv(name);
    return found && found == value;
}

bool enterDriver()
{
    std::lock_guard lock(driverLock);
    return contextDepth > 0;
}

void blockDriverWhile(const std::function<void()> &action)
{
    std::lock_guard lock(driverLock);
    action();
}

bool mayCallDuringCapture()
{
    return captureMode == SW_CU_CAPTURE_MODE_RELAXED;
}

} // namespace sim

using namespace sim;

int cuInit(unsigned)
{
    return kSuccess;
}

int cuGetErrorString(int result, const char **text)
{
    *text = result == kOutOfMemory ? "out of memory" : "simulated error";
    return kSuccess;
}

int cuDeviceGetCount(int *count)
{
    *count = kDevices;
    return kSuccess;
}

int cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return ordinal >= 0 && ordinal < kDevices ? kSuccess : kInvalidDevice;
}

int cuDeviceCanAccessPeer(int *can, int device, int peer)
{
    *can = device != peer && !settingIs("SIM_CUDA_PEER_ACCESS", "0");
    return kSuccess;
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
    *context = &contexts[device];
    return kSuccess;
}

int cuDevicePrimaryCtxRelease_v2(int)
{
    return kSuccess;
}

int cuCtxPushCurrent_v2(void *context)
{
    contextDepth += context != nullptr;
    return context ? kSuccess : kInvalidContext;
}

int cuCtxPopCurrent_v2(void **)
{
    if (contextDepth-- == 0)
        std::abort();
    return kSuccess;
}

int cuThreadExchangeStreamCaptureMode(int *mode)
{
    std::swap(*mode, captureMode);
    return kSuccess;
}
