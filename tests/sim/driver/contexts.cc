// Primary contexts, and each thread's stack of them.
#include "driver.h"

namespace sim {
namespace {

// Plain data, since the driver is called while a thread's objects are destroyed.
constexpr int kDeepestStack = 16;
thread_local CUcontext contextStack[kDeepestStack];
thread_local int contextDepth;

} // namespace

CUcontext currentContext()
{
    return contextDepth > 0 ? contextStack[contextDepth - 1] : nullptr;
}

void retain(CUcontext gpu)
{
    if (!gpu->legacy)
        gpu->legacy = addStream(gpu, false);
    gpu->retained++;
}

int startDriver()
{
    return driver().started && !driver().forked ? CUDA_SUCCESS : cuInit(0);
}

int bindContext()
{
    if (currentContext())
        return CUDA_SUCCESS;
    CUcontext first = nullptr;
    SIM_TRY(startDriver());
    SIM_TRY(cuDevicePrimaryCtxRetain(&first, 0));
    return cuCtxSetCurrent(first);
}

} // namespace sim

using namespace sim;

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    SIM_ENTER_GPU(device);
    retain(*context = gpu);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
    SIM_ENTER_GPU(device);
    if (gpu->retained == 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (gpu->retained == 1)
        awaitGpu(lock, gpu, true);
    gpu->retained--;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    SIM_ENTER_GPU(device);
    *flags = 0;
    *active = gpu->retained > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    SIM_ENTER(kStart);
    *context = currentContext();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    if (!currentContext())
        return CUDA_ERROR_INVALID_CONTEXT;
    *device = currentContext()->ordinal;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    SIM_ENTER(kStart);
    contextDepth -= contextDepth > 0;
    if (context)
        contextStack[contextDepth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    SIM_ENTER(kStart);
    if (!context)
        return CUDA_ERROR_INVALID_VALUE;
    if (contextDepth == kDeepestStack)
        die("contexts are pushed and not popped");
    contextStack[contextDepth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    SIM_ENTER(kStart);
    if (contextDepth == 0)
        die("a context is popped that was not pushed");
    if (context)
        *context = currentContext();
    contextDepth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize()
{
    SIM_ENTER(kContext);
    for (CUgraph capture : driver().captures) {
        if (capture->origin->gpu == currentContext())
            return breakCapture(capture, __func__, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    awaitGpu(lock, currentContext(), false);
    return currentContext()->fault;
}
