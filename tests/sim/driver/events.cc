// Events.
#include <chrono>

#include "driver.h"

struct CUevent_st {
    using Time = std::chrono::steady_clock::time_point;

    CUcontext gpu = nullptr;
    bool timed = false;
    sim::Mark mark{};
    std::shared_ptr<Time> passedAt{}; // readable once the mark has passed
    CUgraph capture = nullptr;        // if it was last recorded in one
    sim::Ancestry ancestry{};
};

using namespace sim;

namespace {

bool isBeingCaptured(CUevent event)
{
    return event->capture && event->capture->capturing;
}

// An event stands for the work that its stream holds. A blocking stream also holds the legacy
// one's.
bool isIdle(CUstream stream)
{
    return !stream->blocking && stream != stream->gpu->legacy && stream->done == stream->queued;
}

CUresult checkEventWait(CUevent event, const char *call)
{
    SIM_TRY(event->gpu->fault.load());
    if (isBeingCaptured(event))
        return breakCapture(event->capture, call, CUDA_ERROR_CAPTURED_EVENT);
    return event->capture ? CUDA_ERROR_INVALID_VALUE : refuseDuringCapture(call);
}

CUresult joinCapture(CUstream stream, CUevent event, const char *call)
{
    if (stream == stream->gpu->legacy)
        return breakCapture(event->capture, call, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (stream->capture && stream->capture != event->capture)
        return breakCapture(stream->capture, call, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    stream->capture = event->capture;
    for (auto [other, steps] : event->ancestry)
        stream->ancestry[other] = std::max(stream->ancestry[other], steps);
    return CUDA_SUCCESS;
}

} // namespace

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    SIM_ENTER(kContext);
    *event = new CUevent_st{.gpu = currentContext(), .timed = !(flags & CU_EVENT_DISABLE_TIMING)};
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event)
{
    // Freed even after a fault, so that the leak checker reports only the caller's leaks.
    std::unique_ptr<CUevent_st> owned(event);
    SIM_ENTER(kDriver);
    return event->gpu->fault;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    SIM_ENTER_STREAM(stream);
    if (stream->gpu != event->gpu)
        return CUDA_ERROR_INVALID_HANDLE;
    SIM_TRY(refuseImplicitCapture(stream, __func__));
    event->capture = stream->capture;
    event->ancestry = stream->ancestry;
    if (event->capture)
        return CUDA_SUCCESS;
    if (!event->timed && isIdle(stream) && setting("SIM_IDLE_EVENT") == "passed") {
        event->mark = {stream, stream->queued};
        return CUDA_SUCCESS;
    }
    Step stamp;
    if (event->timed) {
        event->passedAt = std::make_shared<CUevent_st::Time>();
        stamp = [time = event->passedAt] { *time = std::chrono::steady_clock::now(); };
    }
    event->mark = enqueue(lock, stream, std::move(stamp));
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
    SIM_ENTER(kDriver);
    SIM_TRY(checkEventWait(event, __func__));
    return passed(event->mark) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event)
{
    SIM_ENTER(kDriver);
    SIM_TRY(checkEventWait(event, __func__));
    CUcontext gpu = event->gpu;
    await(lock, {event->mark});
    return gpu->fault;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent from, CUevent to)
{
    SIM_ENTER(kDriver);
    SIM_TRY(from->gpu->fault.load());
    if (!from->passedAt || !to->passedAt || from->gpu != to->gpu)
        return CUDA_ERROR_INVALID_HANDLE;
    if (!passed(from->mark) || !passed(to->mark))
        return CUDA_ERROR_NOT_READY;
    *milliseconds =
        std::chrono::duration<float, std::milli>(*to->passedAt - *from->passedAt).count();
    return CUDA_SUCCESS;
}

// The driver still exports the first version, whose name cuda.h hides.
extern "C" CUresult elapsedTimeV1(float *milliseconds, CUevent from,
                                  CUevent to) asm("cuEventElapsedTime");
CUresult elapsedTimeV1(float *milliseconds, CUevent from, CUevent to)
{
    return cuEventElapsedTime(milliseconds, from, to);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned)
{
    SIM_ENTER_STREAM(stream);
    if (isBeingCaptured(event))
        return joinCapture(stream, event, __func__);
    if (event->capture)
        return CUDA_ERROR_INVALID_VALUE;
    if (stream->capture)
        return event->mark.stream
                   ? breakCapture(stream->capture, __func__, CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
                   : CUDA_SUCCESS;
    SIM_TRY(refuseImplicitCapture(stream, __func__));
    if (setting("SIM_DROP") != "event")
        enqueue(lock, stream, nullptr, {event->mark});
    return CUDA_SUCCESS;
}
