// Memory and copies.
#include "runtime.h"

namespace {

CUdeviceptr number(const void *address)
{
    return reinterpret_cast<CUdeviceptr>(address);
}

int allocate(void **address, size_t size)
{
    *address = nullptr;
    return size ? cuMemAlloc(reinterpret_cast<CUdeviceptr *>(address), size) : CUDA_SUCCESS;
}

int copyNow(void *to, const void *from, size_t size)
{
    SIM_TRY(cuMemcpyAsync(number(to), number(from), size, nullptr));
    return cuStreamSynchronize(nullptr);
}

int describe(cudaPointerAttributes *attributes, const void *address)
{
    *attributes = {};
    sim::Memory kind = sim::kindOf(address, &attributes->device);
    attributes->type = kind == sim::Memory::kDevice   ? cudaMemoryTypeDevice
                       : kind == sim::Memory::kPinned ? cudaMemoryTypeHost
                                                      : cudaMemoryTypeUnregistered;
    return CUDA_SUCCESS;
}

} // namespace

SIM_IN_CONTEXT(cudaMemGetInfo, (size_t *free, size_t *total), cuMemGetInfo(free, total))
SIM_IN_CONTEXT(cudaMalloc, (void **address, size_t size), allocate(address, size))
SIM_IN_CONTEXT(cudaFree, (void *address), address ? cuMemFree(number(address)) : CUDA_SUCCESS)
SIM_IN_CONTEXT(cudaHostAlloc, (void **host, size_t size, unsigned flags),
               cuMemHostAlloc(host, size, flags))
SIM_IN_CONTEXT(cudaMallocHost, (void **host, size_t size), cuMemHostAlloc(host, size, 0))
SIM_IN_CONTEXT(cudaFreeHost, (void *host), host ? cuMemFreeHost(host) : CUDA_SUCCESS)
SIM_IN_CONTEXT(cudaHostRegister, (void *host, size_t size, unsigned flags),
               cuMemHostRegister(host, size, flags))
SIM_IN_CONTEXT(cudaHostUnregister, (void *host), cuMemHostUnregister(host))
SIM_NO_CONTEXT(cudaPointerGetAttributes, (cudaPointerAttributes * attributes, const void *address),
               describe(attributes, address))

SIM_IN_CONTEXT(cudaMemcpy, (void *to, const void *from, size_t size, cudaMemcpyKind),
               copyNow(to, from, size))
SIM_IN_CONTEXT(cudaMemcpyAsync,
               (void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t stream),
               cuMemcpyAsync(number(to), number(from), size, stream))
SIM_IN_CONTEXT(cudaMemcpyPeerAsync,
               (void *to, int, const void *from, int, size_t size, cudaStream_t stream),
               cuMemcpyPeerAsync(number(to), nullptr, number(from), nullptr, size, stream))
SIM_IN_CONTEXT(cudaMemsetAsync, (void *to, int byte, size_t size, cudaStream_t stream),
               cuMemsetD8Async(number(to), byte, size, stream))
