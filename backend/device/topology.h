/* Whether one GPU should read another's memory. Thread-safe, and slow. */
#pragma once

#include "base/settings.h"
#include "device/gpu.h"

/* The part of NVML that we call, loaded at run time. Unlike CUDA, it sees the GPUs that
 * CUDA_VISIBLE_DEVICES hides. tests/c/driver_abi.cc checks these declarations. */
enum {
    SW_NVML_P2P_NVLINK = 2,
    SW_NVML_P2P_OK = 0,
    SW_NVML_ONE_SWITCH = 10,
    SW_NVML_SWITCHES = 20,
    SW_NVML_ONE_NODE = 40,
};

/* X(symbol, parameters). Each returns an nvmlReturn_t. Devices are void *. */
/* clang-format off */
#define SW_NVML_FUNCTIONS(X)                                                                       \
    X(nvmlInit_v2, (void))                                                                         \
    X(nvmlShutdown, (void))                                                                        \
    X(nvmlDeviceGetHandleByPciBusId_v2, (const char *, void **))                                   \
    X(nvmlDeviceGetP2PStatus, (void *, void *, int, int *))                                        \
    X(nvmlDeviceGetTopologyCommonAncestor, (void *, void *, int *))
/* clang-format on */

/* Fails, with the reason, if `reader` is further from `owner` than `level`, or if some other GPU of
 * this process is known to have no access: a later receive may be on that one. */
sw_status_t sw_topology_check(const sw_gpu_t *reader, const sw_gpu_identity_t *owner,
                              sw_p2p_level_t level);
