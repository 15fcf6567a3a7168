// Plain device memory and pinned host memory.
#include <sys/mman.h>

#include <algorithm>

#include "driver.h"

namespace sim {

size_t totalMemory()
{
    return static_cast<size_t>(numericSetting("SIM_MEMORY_MIB")) << 20;
}

size_t freeMemory(CUcontext gpu)
{
    return totalMemory() - std::min(totalMemory(), gpu->allocated + gpu->filled);
}

CUresult allocateOn(CUcontext gpu, size_t size, CUdeviceptr *address)
{
    if (size == 0)
        return CUDA_ERROR_INVALID_VALUE;
    if (size > freeMemory(gpu) || !(*address = reserveAddresses(size)) ||
        !back(*address, size, PROT_READ | PROT_WRITE))
        return CUDA_ERROR_OUT_OF_MEMORY;
    madvise(shadowOf(*address, size), size, MADV_HUGEPAGE); // page faults are most of the cost
    ranges()[*address] = {.size = size, .gpu = gpu->ordinal, .reachedBy = 1U << gpu->ordinal};
    gpu->allocated += size;
    return CUDA_SUCCESS;
}

CUresult freeAt(CUdeviceptr address)
{
    auto found = ranges().find(address);
    if (found == ranges().end() || found->second.pages || kindAt(address) != Memory::kDevice)
        return CUDA_ERROR_INVALID_VALUE;
    size_t size = found->second.size;
    gpuAt(found->second.gpu)->allocated -= size;
    ranges().erase(found);
    freeAddresses(address, size);
    return CUDA_SUCCESS;
}

namespace {

CUresult pin(void *host, size_t size, bool portable)
{
    if (!host || size == 0 || kindAt(numberOf(host)) == Memory::kDevice)
        return CUDA_ERROR_INVALID_VALUE;
    if (overlapsRange(numberOf(host), size))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    int gpu = currentContext()->ordinal;
    ranges()[numberOf(host)] = {
        .size = size, .gpu = gpu, .reachedBy = portable ? kEveryGpu : 1U << gpu};
    return CUDA_SUCCESS;
}

CUresult unpin(Lock &lock, void *host, const char *call, size_t *size)
{
    SIM_TRY(refuseDuringCapture(call));
    awaitGpu(lock, currentContext(), true);
    auto found = ranges().find(numberOf(host));
    if (found == ranges().end() || kindAt(numberOf(host)) != Memory::kPinned)
        return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    *size = found->second.size;
    ranges().erase(found);
    return CUDA_SUCCESS;
}

} // namespace
} // namespace sim

using namespace sim;

CUresult cuMemGetInfo(size_t *free, size_t *total)
{
    SIM_ENTER(kContext);
    *free = freeMemory(currentContext());
    *total = totalMemory();
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size)
{
    SIM_ENTER(kContext);
    SIM_TRY(refuseDuringCapture(__func__));
    return allocateOn(currentContext(), size, address);
}

CUresult cuMemFree(CUdeviceptr address)
{
    SIM_ENTER(kContext);
    SIM_TRY(refuseDuringCapture(__func__));
    if (auto range = rangeAt(address); range != ranges().end())
        awaitGpu(lock, gpuAt(range->second.gpu), true);
    return freeAt(address);
}

CUresult cuMemHostAlloc(void **host, size_t size, unsigned)
{
    SIM_ENTER(kContext);
    SIM_TRY(refuseDuringCapture(__func__));
    *host = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *host == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : pin(*host, size, true);
}

CUresult cuMemFreeHost(void *host)
{
    SIM_ENTER(kContext);
    size_t size = 0;
    SIM_TRY(unpin(lock, host, __func__, &size));
    munmap(host, size);
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *host, size_t size, unsigned flags)
{
    SIM_ENTER(kContext);
    SIM_TRY(refuseDuringCapture(__func__));
    if (setting("SIM_HOST_REGISTER") == "fails")
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (setting("SIM_HOST_REGISTER") == "unsupported")
        return CUDA_ERROR_NOT_SUPPORTED;
    return pin(host, size, flags & CU_MEMHOSTREGISTER_PORTABLE);
}

CUresult cuMemHostUnregister(void *host)
{
    SIM_ENTER(kContext);
    size_t size = 0;
    return unpin(lock, host, __func__, &size);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *host, unsigned)
{
    SIM_ENTER(kContext);
    *address = numberOf(host);
    return kindAt(*address) == Memory::kPinned ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

size_t simPinnedBytes()
{
    Lock lock(driver().mutex);
    size_t total = 0;
    for (const auto &[address, range] : ranges())
        total += kindAt(address) == Memory::kPinned ? range.size : 0;
    return total;
}
