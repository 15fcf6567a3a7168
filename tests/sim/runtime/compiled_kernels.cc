// What nvcc's generated code calls. Of the compiled kernels only torch.cuda._sleep()'s can run;
// ../kernels replaces the operators that would launch the others.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime.h"

namespace {

using namespace std::chrono_literals;

constexpr int64_t kCyclesPerMicrosecond = 2000;

// A list and not a map: every import of torch registers tens of thousands, and few are looked up.
struct Registered {
    std::mutex mutex;
    std::vector<std::pair<const void *, const char *>> kernels;
};

Registered &registered()
{
    static auto &all = *new Registered;
    return all;
}

const char *nameOf(const void *kernel)
{
    std::lock_guard lock(registered().mutex);
    auto &kernels = registered().kernels;
    auto found = std::ranges::find(kernels, kernel, [](const auto &each) { return each.first; });
    if (found == kernels.end())
        return "with no name";
    std::iter_swap(found, kernels.begin());
    return kernels[0].second;
}

void spin(int64_t cycles)
{
    auto now = std::chrono::steady_clock::now;
    auto end = now() + std::chrono::microseconds(cycles / kCyclesPerMicrosecond);
    while (now() < end && sim::gpuRuns())
        std::this_thread::sleep_until(std::min(end, now() + 10ms));
}

int launchCompiled(const void *kernel, void **arguments, cudaStream_t stream)
{
    const char *name = nameOf(kernel);
    if (std::strstr(name, "spin_kernel"))
        return sim::launchKernel(
            stream, "spin", [cycles = *static_cast<int64_t *>(arguments[0])] { spin(cycles); });
    std::fprintf(stderr, "simulated GPU: cannot run the kernel %.200s\n", name);
    return cudaErrorNoKernelImageForDevice;
}

thread_local cudaStream_t configuredStream;

} // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the names are NVIDIA's
extern "C" {

void **__cudaRegisterFatBinary(void *)
{
    static void *handle;
    return &handle;
}

// These would hand the real runtime a handle that is not its own.
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}
void __cudaRegisterVar(void **) {}

void __cudaRegisterFunction(void **, const char *kernel, char *, const char *name)
{
    std::lock_guard lock(registered().mutex);
    registered().kernels.emplace_back(kernel, name);
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream)
{
    configuredStream = stream;
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *, dim3 *, size_t *, cudaStream_t *stream)
{
    *stream = configuredStream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **handle, const void *kernel)
{
    *handle = kernel;
    return cudaSuccess;
}

} // extern "C"

SIM_IN_CONTEXT(__cudaLaunchKernel,
               (const void *kernel, dim3, dim3, void **arguments, size_t, cudaStream_t stream),
               launchCompiled(kernel, arguments, stream))
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
SIM_IN_CONTEXT(cudaLaunchKernel,
               (const void *kernel, dim3, dim3, void **arguments, size_t, cudaStream_t stream),
               launchCompiled(kernel, arguments, stream))
