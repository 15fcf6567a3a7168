// CUDA streams and events, for any thread. The shim is compiled without CUDA's headers.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <optional>

#include "stagewire.h"

namespace stagewire {

c10::Stream currentStream(c10::Device device);
// Lasts as long as the process. Torch's own streams come from a pool that the whole program shares.
c10::Stream privateStream(c10::Device gpu);

// The default stream cannot be captured, which saves asking the driver.
inline bool isCapturing(c10::Stream stream)
{
    return stream.native_handle() && sw_cuda_is_capturing(stream.native_handle());
}

// While it lives, this thread's CUDA calls cannot break a graph capture. Does nothing for a CPU.
class RelaxedCapture {
public:
    explicit RelaxedCapture(c10::Device device) : cuda_(device.is_cuda()) { exchange(); }
    ~RelaxedCapture() { exchange(); }
    RelaxedCapture(const RelaxedCapture &) = delete;
    RelaxedCapture &operator=(const RelaxedCapture &) = delete;

private:
    void exchange() noexcept
    {
        if (cuda_)
            sw_cuda_exchange_capture_mode(&mode_);
    }

    const bool cuda_;
    int mode_ = 2; // CU_STREAM_CAPTURE_MODE_RELAXED
};

// Follows the work that is on a GPU's current stream when it is made. Unlike c10::Event, it breaks
// no capture, and makes no context on the default GPU of whichever thread uses it.
class GpuEvent {
public:
    explicit GpuEvent(c10::Device gpu);
    GpuEvent(GpuEvent &&other) noexcept;
    ~GpuEvent();

    bool hasPassed() const;
    void blockCurrentStream() const;

private:
    const c10::Device gpu_;
    std::optional<c10::Event> event_;
};

} // namespace stagewire
