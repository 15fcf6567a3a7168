#pragma once

#include <string_view>

#include "sim_cuda.h"

namespace sim {

enum Result {
    kSuccess = 0,
    kInvalidValue = 1,
    kOutOfMemory = 2,
    kInvalidDevice = 101,
    kInvalidContext = 201,
    kNotReady = 600,
    kIllegalAddress = 700,
    kAlreadyRegistered = 712,
    kCaptureUnsupported = 900,
};

bool settingIs(const char *name, std::string_view value);

// Waits while another thread blocks the driver. False if this thread has no context.
bool enterDriver();
void blockDriverWhile(const std::function<void()> &action);
bool mayCallDuringCapture();

// Where a device address really is, or null if that range is not mapped and accessible.
char *resolve(sw_device_pointer_t address, size_t size);
void synchronizeAll();

} // namespace sim

#define SIM_ENTER()                                                                                \
    if (!sim::enterDriver())                                                                       \
    return sim::kInvalidContext
