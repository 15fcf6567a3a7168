#include "device/topology.h"

#include "base/system.h"

#include <dlfcn.h>
#include <string.h>

typedef struct nvml {
    SW_NVML_FUNCTIONS(SW_DRIVER_FIELD)
} nvml_t;

static bool is_same(const sw_cu_uuid_t *a, const sw_cu_uuid_t *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

/* CUDA answers only for the GPUs that it shows us. */
static sw_status_t check_peer_access(const sw_gpu_identity_t *owner)
{
    int count, device, owning = -1;
    SW_TRY(SW_CU(cuDeviceGetCount, &count));
    for (int ordinal = 0; ordinal < count && owning < 0; ordinal++) {
        sw_cu_uuid_t uuid;
        SW_TRY(SW_CU(cuDeviceGet, &device, ordinal));
        SW_TRY(SW_CU(cuDeviceGetUuid_v2, &uuid, device));
        owning = is_same(&uuid, &owner->uuid) ? device : -1;
    }
    for (int ordinal = 0; ordinal < count && owning >= 0; ordinal++) {
        int can_access = 1;
        SW_TRY(SW_CU(cuDeviceGet, &device, ordinal));
        if (device != owning)
            SW_TRY(SW_CU(cuDeviceCanAccessPeer, &can_access, device, owning));
        if (!can_access)
            return SW_FAIL(SW_ERR_UNSUPPORTED,
                           "the receiver's GPU %d has no peer access to the sender's", ordinal);
    }
    return SW_OK;
}

static sw_p2p_level_t ask_nvml(const nvml_t *nvml, const char *bus_id, const char *other_bus_id)
{
    void *gpu, *other;
    int answer;
    if (nvml->nvmlDeviceGetHandleByPciBusId_v2(bus_id, &gpu) != 0 ||
        nvml->nvmlDeviceGetHandleByPciBusId_v2(other_bus_id, &other) != 0)
        return SW_P2P_UNSET;
    if (nvml->nvmlDeviceGetP2PStatus(gpu, other, SW_NVML_P2P_NVLINK, &answer) == 0 &&
        answer == SW_NVML_P2P_OK)
        return SW_P2P_NVL;
    if (nvml->nvmlDeviceGetTopologyCommonAncestor(gpu, other, &answer) != 0)
        return SW_P2P_UNSET;
    return answer <= SW_NVML_ONE_SWITCH ? SW_P2P_PIX
           : answer <= SW_NVML_SWITCHES ? SW_P2P_PXB
           : answer <= SW_NVML_ONE_NODE ? SW_P2P_PHB
                                        : SW_P2P_SYS;
}

/* SW_P2P_UNSET if NVML cannot say. */
static sw_p2p_level_t distance(const char *bus_id, const char *other_bus_id)
{
    nvml_t nvml;
#define NVML_ROW(symbol, parameters) {#symbol, &nvml.symbol},
    const sw_symbol_t symbols[] = {SW_NVML_FUNCTIONS(NVML_ROW){NULL, NULL}};
    void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
    if (!library || sw_symbols_find(library, symbols) || nvml.nvmlInit_v2() != 0)
        return SW_P2P_UNSET;
    sw_p2p_level_t found = ask_nvml(&nvml, bus_id, other_bus_id);
    nvml.nvmlShutdown();
    return found;
}

sw_status_t sw_topology_check(const sw_gpu_t *reader, const sw_gpu_identity_t *owner,
                              sw_p2p_level_t level)
{
    static const char *const names[] = {
        [SW_P2P_PIX] = "PIX", [SW_P2P_PXB] = "PXB", [SW_P2P_PHB] = "PHB", [SW_P2P_SYS] = "SYS"};
    SW_TRY(check_peer_access(owner));
    if (is_same(&reader->identity.uuid, &owner->uuid) || level == SW_P2P_SYS)
        return SW_OK;
    sw_p2p_level_t found = distance(reader->identity.bus_id, owner->bus_id);
    if (found == SW_P2P_UNSET)
        return SW_FAIL(SW_ERR_UNSUPPORTED, "NVML does not show the receiver how to reach the "
                                           "sender's GPU, as where each rank is isolated with one");
    /* Reading over PCIe can be slow, or hang behind an IOMMU, so it has to be asked for. */
    if (found > (level == SW_P2P_UNSET ? SW_P2P_NVL : level))
        return SW_FAIL(SW_ERR_UNSUPPORTED,
                       "the GPUs have no NVLink between them, and NCCL_P2P_LEVEL is not %s%s",
                       names[found], found == SW_P2P_SYS ? "" : " or higher");
    return SW_OK;
}
