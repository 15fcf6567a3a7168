#include "backend.hpp"

namespace stagewire {

void Backend::monitoredBarrier(const c10d::BarrierOptions &options, bool)
{
    barrier(options)->wait();
}

} // namespace stagewire
