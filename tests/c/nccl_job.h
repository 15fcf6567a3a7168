// Jobs whose CUDA tensors go between hosts, on the simulated NCCL.
#pragma once

#include "job.h"
#include "sim/sim.h"

namespace lanes {

constexpr size_t kUnbuffered = 200 * kKiB;

// With one hardware queue, a kernel that waits holds up every stream.
class Nccl : public testing::TestWithParam<int> {
protected:
    static Job job(int size = 2, Environment environment = {}, std::set<int> killed = {})
    {
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = std::to_string(GetParam());
        return {size, linkNamed("Cuda"), onLanes(std::move(environment)), std::move(killed)};
    }
};

inline std::vector<Request> postBatch(Rank &me, const std::vector<sw_operation_t> &operations)
{
    std::vector<sw_request_t *> posted(operations.size());
    EXPECT_OK(sw_post_batch(me.group.get(), operations.data(), operations.size(), posted.data()));
    std::vector<Request> requests;
    requests.reserve(posted.size());
    for (sw_request_t *request : posted)
        requests.emplace_back(request, sw_request_free);
    return requests;
}

// Rank 0 to rank 1, to the end on both GPUs.
inline void openLane(Rank &me)
{
    Buffer &buffer = me.buffer(kSmall);
    Request request = me.rank == 0 ? me.isend(buffer, 1) : me.irecv(buffer, 0);
    EXPECT_OK(sw_request_wait(request.get(), kPatience));
    me.meet();
}

inline sw_status_t tryPost(Rank &me, bool sending, int rank, int64_t tag = 0)
{
    sw_request_t *request = nullptr;
    sw_status_t status = (sending ? sw_isend : sw_irecv)(me.group.get(), &me.buffer(kSmall).tensor,
                                                         rank, tag, &request);
    sw_request_free(request);
    return status;
}

} // namespace lanes
