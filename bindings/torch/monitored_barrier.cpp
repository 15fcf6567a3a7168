#include "backend.hpp"

#include "retry.hpp"

namespace stagewire {

// A blocking barrier already passes on all ranks or on none, and names the missing.
void Backend::monitoredBarrier(const c10d::BarrierOptions &options, bool)
{
    c10d::BarrierOptions timed = options;
    if (timed.timeout == Timeout::zero()) // which to barrier() means none was given
        timed.timeout = Timeout(1);
    retry::BlockingCall blocking;
    barrier(timed)->wait();
}

} // namespace stagewire
