// Errors, devices and the driver's entry points.
#include <dlfcn.h>

#include <utility>

#include "runtime.h"

namespace {

thread_local cudaError_t lastError;

int setDevice(int device)
{
    CUcontext context = nullptr;
    SIM_TRY(cuDevicePrimaryCtxRetain(&context, device));
    return cuCtxSetCurrent(context);
}

int getDevice(int *device)
{
    if (cuCtxGetDevice(device) != CUDA_SUCCESS)
        *device = 0;
    return CUDA_SUCCESS;
}

int getProperties(cudaDeviceProp *properties, int device)
{
    *properties = {};
    SIM_TRY(cuDeviceGetName(properties->name, sizeof properties->name, device));
    SIM_TRY(cuDeviceGetUuid(&properties->uuid, device));
    SIM_TRY(cuDeviceTotalMem(&properties->totalGlobalMem, device));
    for (auto [field, attribute] : {
             std::pair{&properties->major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
             {&properties->warpSize, CU_DEVICE_ATTRIBUTE_WARP_SIZE},
             {&properties->multiProcessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
             {&properties->maxThreadsPerBlock, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK},
             {&properties->maxThreadsPerMultiProcessor,
              CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR},
             {&properties->pciBusID, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID},
             {&properties->unifiedAddressing, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING},
         })
        SIM_TRY(cuDeviceGetAttribute(field, attribute, device));
    return CUDA_SUCCESS;
}

// Copies between GPUs work without it, and no simulated kernel reads another GPU's memory.
int enablePeerAccess(int peer)
{
    int device = 0, can = 0;
    SIM_TRY(cuCtxGetDevice(&device));
    SIM_TRY(cuDeviceCanAccessPeer(&can, device, peer));
    return can ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
}

CUresult notSimulated()
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

// PyTorch insists on finding functions that it never calls here, and calls cuLogs if it finds them.
void *driverFunction(const std::string &name)
{
    static void *const driver = dlopen("libcuda.so.1", RTLD_NOW);
    for (const char *version : {"_v3", "_v2", ""}) {
        if (void *found = dlsym(driver, (name + version).c_str()))
            return found;
    }
    return name.starts_with("cuLogs") ? nullptr : reinterpret_cast<void *>(notSimulated);
}

} // namespace

cudaError_t sim::noted(int result)
{
    auto error = static_cast<cudaError_t>(result);
    if (error != cudaSuccess && error != cudaErrorNotReady)
        lastError = error;
    return error;
}

cudaError_t cudaGetLastError()
{
    return std::exchange(lastError, cudaSuccess);
}

cudaError_t cudaPeekAtLastError()
{
    return lastError;
}

cudaError_t cudaDriverGetVersion(int *version)
{
    return sim::noted(cuDriverGetVersion(version));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *status)
{
    *function = driverFunction(name);
    if (status)
        *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

SIM_NO_CONTEXT(cudaGetDeviceCount, (int *count), cuDeviceGetCount(count))
SIM_NO_CONTEXT(cudaSetDevice, (int device), setDevice(device))
SIM_NO_CONTEXT(cudaGetDevice, (int *device), getDevice(device))
SIM_NO_CONTEXT(cudaGetDeviceProperties, (cudaDeviceProp * properties, int device),
               getProperties(properties, device))
SIM_NO_CONTEXT(cudaDeviceGetAttribute, (int *value, cudaDeviceAttr attribute, int device),
               cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(attribute), device))
SIM_NO_CONTEXT(cudaDeviceGetPCIBusId, (char *id, int size, int device),
               cuDeviceGetPCIBusId(id, size, device))
SIM_NO_CONTEXT(cudaDeviceCanAccessPeer, (int *can, int device, int peer),
               cuDeviceCanAccessPeer(can, device, peer))
SIM_IN_CONTEXT(cudaDeviceEnablePeerAccess, (int peer, unsigned), enablePeerAccess(peer))
SIM_IN_CONTEXT(cudaDeviceSynchronize, (), cuCtxSynchronize())
