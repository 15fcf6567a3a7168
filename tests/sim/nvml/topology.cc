// How the GPUs are connected. Without NVLink, all are behind one PCIe host bridge.
#include "../services.h"

namespace {

constexpr int kNvlinkCapability = 2, kStatusOk = 0, kStatusNotSupported = 5, kHostBridge = 30;

} // namespace

extern "C" {

int nvmlDeviceGetP2PStatus(const int *, const int *, int capability, int *status)
{
    SIM_TRY(sim::intercept(__func__));
    std::string access = sim::setting("SIM_PEER_ACCESS");
    bool able = capability == kNvlinkCapability ? access == "nvlink" : access != "none";
    *status = able ? kStatusOk : kStatusNotSupported;
    return 0;
}

int nvmlDeviceGetTopologyCommonAncestor(const int *, const int *, int *level)
{
    SIM_TRY(sim::intercept(__func__));
    *level = kHostBridge;
    return 0;
}

} // extern "C"
