#include "gpu.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "errors.hpp"

namespace stagewire {
namespace {

constexpr unsigned kStreamNonBlocking = 1;
constexpr int kHighestPriority = -100; // the driver clamps it

// Only for a process that has a CUDA tensor, and so the driver.
template <class... Arguments>
auto driverFunction(const char *name) noexcept
{
    static void *const driver = dlopen("libcuda.so.1", RTLD_LAZY);
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
}

template <class... Arguments>
void callDriver(const char *name, Arguments... arguments)
{
    if (int error = driverFunction<Arguments...>(name)(arguments...))
        fail(c10::str(name, " failed with CUDA error ", error));
}

c10::Stream createStream(c10::Device gpu)
{
    int device = 0;
    void *context = nullptr, *handle = nullptr;
    callDriver("cuDeviceGet", &device, int{gpu.index()});
    callDriver("cuDevicePrimaryCtxRetain", &context, device); // kept, as the stream is
    callDriver("cuCtxPushCurrent_v2", context);
    callDriver("cuStreamCreateWithPriority", &handle, kStreamNonBlocking, kHighestPriority);
    callDriver("cuCtxPopCurrent_v2", &context);
    // As c10::cuda::getStreamFromExternal() makes one.
    c10::Stream stream(c10::Stream::UNSAFE, gpu, reinterpret_cast<c10::StreamId>(handle));
    TORCH_INTERNAL_ASSERT(stream.native_handle() == handle);
    return stream;
}

} // namespace

c10::Stream currentStream(c10::Device device)
{
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

c10::Stream privateStream(c10::Device gpu)
{
    static std::mutex mutex;
    static auto &streams = *new std::map<c10::DeviceIndex, c10::Stream>; // used at exit
    std::lock_guard lock(mutex);
    if (!streams.contains(gpu.index()))
        streams.emplace(gpu.index(), createStream(gpu));
    return streams.at(gpu.index());
}

bool isCapturing(c10::Stream stream)
{
    static const auto ask = driverFunction<void *, int *>("cuStreamIsCapturing");
    int status = 0;
    return ask(stream.native_handle(), &status) == 0 && status != 0;
}

void RelaxedCapture::exchange() noexcept
{
    if (!cuda_)
        return;
    static const auto swapMode = driverFunction<int *>("cuThreadExchangeStreamCaptureMode");
    swapMode(&mode_);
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
