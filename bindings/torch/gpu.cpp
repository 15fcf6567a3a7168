#include "gpu.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>

#include "errors.hpp"

namespace stagewire {

c10::Stream currentStream(c10::Device device)
{
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

c10::Stream privateStream(c10::Device gpu)
{
    static std::mutex mutex;
    static auto &streams = *new std::map<c10::DeviceIndex, c10::Stream>; // used at exit
    std::lock_guard lock(mutex);
    if (!streams.contains(gpu.index())) {
        void *handle = nullptr;
        check(sw_cuda_stream_create(gpu.index(), &handle));
        // As c10::cuda::getStreamFromExternal() makes one.
        c10::Stream stream(c10::Stream::UNSAFE, gpu, reinterpret_cast<c10::StreamId>(handle));
        TORCH_INTERNAL_ASSERT(stream.native_handle() == handle);
        streams.emplace(gpu.index(), stream);
    }
    return streams.at(gpu.index());
}

GpuEvent::GpuEvent(c10::Device gpu) : gpu_(gpu), event_(c10::kCUDA)
{
    c10::DeviceGuard onItsGpu(gpu_);
    event_->record(currentStream(gpu_));
}

GpuEvent::GpuEvent(GpuEvent &&other) noexcept
    : gpu_(other.gpu_), event_(std::exchange(other.event_, std::nullopt))
{
}

GpuEvent::~GpuEvent()
{
    if (!event_)
        return;
    try {
        c10::DeviceGuard onItsGpu(gpu_);
        event_.reset();
    } catch (const std::exception &error) {
        warn(error.what());
    }
}

bool GpuEvent::hasPassed() const
{
    c10::DeviceGuard onItsGpu(gpu_);
    RelaxedCapture relaxed(gpu_);
    return !event_ || event_->query();
}

void GpuEvent::blockCurrentStream() const
{
    c10::DeviceGuard onItsGpu(gpu_);
    if (event_)
        event_->block(currentStream(gpu_));
}

} // namespace stagewire
