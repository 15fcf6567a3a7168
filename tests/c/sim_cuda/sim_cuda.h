// A simulated CUDA driver. It proves logic, never speed or hardware support.
//
// Streams are threads that delay each step at random, so a missing wait gives wrong data. The host
// cannot read device addresses, and a queued step that meets unmapped memory aborts the process.
//
//   CUDA_DEVICE_MAX_CONNECTIONS=1  all streams share one queue, in the order of the calls
//   SIM_CUDA_PEER_ACCESS=0         the two GPUs cannot map each other's memory
//   SIM_CUDA_DROP=value | event    ignore cuStreamWaitValue32 or cuStreamWaitEvent
#pragma once

#include <functional>

#include "device/driver.h"

extern "C" {
#define SIM_DECLARE(symbol, parameters) int symbol parameters;
SW_DRIVER_FUNCTIONS(SIM_DECLARE)
}

// What an application would do with the runtime API.
namespace sim {

constexpr int kDevices = 2;
constexpr size_t kLargestAllocation = size_t{1} << 30;

void *allocate(size_t size);
// As cudaFree() can, this waits for every stream and blocks other threads' driver calls meanwhile.
void freeBlockingTheDriver(void *memory);
void release(void *memory);

void *createStream();
// A kernel.
void launch(void *stream, std::function<void()> step);
void synchronize(void *stream);
// At once, between any two of host and device memory.
void copy(void *to, const void *from, size_t size);

void beginCapture(void *stream);
// False if another thread's call has broken the capture.
bool endCapture(void *stream);

// Every later event query fails, as after an illegal access.
void breakTheGpu();
// Bytes mapped with cuMemMap() now.
size_t mappedBytes();

} // namespace sim
