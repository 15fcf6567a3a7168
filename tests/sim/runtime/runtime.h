// The part of the CUDA runtime that PyTorch calls, on the simulated driver. The two share error
// numbers. The real runtime still loads behind it, and fails any call that is missing here.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "../services.h"

namespace sim {

// Keeps an error for cudaGetLastError().
cudaError_t noted(int result);

} // namespace sim

// Defines a function that makes a context current if none is, and then makes the driver's call.
#define SIM_IN_CONTEXT(name, parameters, ...)                                                      \
    extern "C" cudaError_t name parameters                                                         \
    {                                                                                              \
        int unbound = sim::bindContext();                                                          \
        return sim::noted(unbound ? unbound : (__VA_ARGS__));                                      \
    }

// The same for a function that creates no context.
#define SIM_NO_CONTEXT(name, parameters, ...)                                                      \
    extern "C" cudaError_t name parameters                                                         \
    {                                                                                              \
        int unstarted = sim::startDriver();                                                        \
        return sim::noted(unstarted ? unstarted : (__VA_ARGS__));                                  \
    }
