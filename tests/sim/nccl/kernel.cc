// One communicator's operations in a group: their connections, and the kernel that runs them.
#include <algorithm>
#include <set>
#include <utility>

#include "communicator.h"

namespace sim {
namespace {

// A send to oneself meets the receive from oneself in the same group.
void copyWithinRank(ncclComm_t comm, std::vector<Transfer> &transfers)
{
    std::deque<Transfer> own[2];
    for (const Transfer &each : transfers) {
        if (each.peer == comm->rank)
            own[each.sending].push_back(each);
    }
    if (own[false].size() != own[true].size())
        die("an NCCL send to oneself has no receive in its group");
    for (size_t i = 0; i < own[true].size(); i++)
        copy(own[false][i].bytes, own[true][i].bytes,
             std::min(own[false][i].size, own[true][i].size));
    std::erase_if(transfers, [&](const Transfer &each) { return each.peer == comm->rank; });
}

// Sizes are not compared, so a mismatch shifts all later bytes.
void runKernel(const std::vector<Operation> &operations)
{
    ncclComm_t comm = operations[0].comm;
    std::lock_guard lock(comm->runningKernel);
    if (comm->ended)
        die("an NCCL kernel runs after its communicator has ended");
    std::vector<Transfer> transfers;
    for (const Operation &operation : operations) {
        if (operation.collective) {
            operation.collective();
            continue;
        }
        Transfer &transfer = transfers.emplace_back(operation.transfer);
        transfer.bytes = bytesAt(transfer.bytes, transfer.size);
    }
    copyWithinRank(comm, transfers);
    exchange(comm, kPointToPoint, std::move(transfers));
}

CUresult follow(CUstream later, CUstream earlier)
{
    if (later == earlier)
        return CUDA_SUCCESS;
    CUevent event = nullptr;
    SIM_TRY(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    CUresult result = cuEventRecord(event, earlier);
    result = result ? result : cuStreamWaitEvent(later, event, 0);
    cuEventDestroy(event);
    return result;
}

// Under NCCL_LAUNCH_ORDER_IMPLICIT, a kernel starts only after the one before it on its GPU has,
// whichever communicator that belongs to.
CUresult followLastStart(ncclComm_t comm, CUstream stream)
{
    static std::mutex mutex;
    static CUevent starts[kMostGpus];
    if (setting("NCCL_LAUNCH_ORDER_IMPLICIT") != "1")
        return CUDA_SUCCESS;
    std::lock_guard lock(mutex);
    CUevent &start = starts[comm->device];
    if (!start)
        SIM_TRY(cuEventCreate(&start, CU_EVENT_DISABLE_TIMING));
    SIM_TRY(cuStreamWaitEvent(stream, start, 0));
    return cuEventRecord(start, stream);
}

// A captured kernel follows its communicator's last one in that graph and a host node, and keeps
// the communicator from ending until the graph is destroyed.
CUresult prepareCapturedKernel(ncclComm_t comm, CUstream stream)
{
    CUstreamCaptureStatus status{};
    cuuint64_t capture = 0;
    CUgraph graph = nullptr;
    SIM_TRY(cuStreamGetCaptureInfo(stream, &status, &capture, &graph, nullptr, nullptr, nullptr));
    if (std::exchange(comm->lastCapture, capture) == capture)
        SIM_TRY(cuStreamWaitEvent(stream, comm->lastCapturedKernel, 0));
    CUhostFn wakeProxy = [](void *) {};
    SIM_TRY(cuLaunchHostFunc(stream, wakeProxy, nullptr));
    CUhostFn release = [](void *own) { static_cast<ncclComm_t>(own)->kernelsInGraphs--; };
    CUuserObject object = nullptr;
    SIM_TRY(cuUserObjectCreate(&object, comm, release, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    comm->kernelsInGraphs++;
    return cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
}

// It joins all of its operations' streams, and follows the communicator's last kernel.
CUresult launchKernelOf(const std::vector<Operation> &operations)
{
    ncclComm_t comm = operations[0].comm;
    CUstream stream = operations[0].stream;
    CUstreamCaptureStatus capturing{};
    SIM_TRY(cuStreamIsCapturing(stream, &capturing));
    SIM_TRY(capturing ? prepareCapturedKernel(comm, stream)
                      : cuStreamWaitEvent(stream, comm->lastKernel, 0));
    for (const Operation &operation : operations)
        SIM_TRY(follow(stream, operation.stream));
    if (!capturing)
        SIM_TRY(followLastStart(comm, stream));
    SIM_TRY(CUresult(launchKernel(stream, kKernelName, [operations] { runKernel(operations); })));
    for (const Operation &operation : operations)
        SIM_TRY(follow(operation.stream, stream));
    return cuEventRecord(capturing ? comm->lastCapturedKernel : comm->lastKernel, stream);
}

Note::Kind answerTo(Note::Kind kind)
{
    return kind == Note::kWillShare  ? kind
           : kind == Note::kWillSend ? Note::kWillReceive
                                     : Note::kWillSend;
}

} // namespace

OnGpu::OnGpu(ncclComm_t comm, CUstreamCaptureMode mode) : mode_(mode)
{
    cuCtxPushCurrent(comm->context);
    cuThreadExchangeStreamCaptureMode(&mode_);
}

OnGpu::~OnGpu()
{
    cuThreadExchangeStreamCaptureMode(&mode_);
    cuCtxPopCurrent(nullptr);
}

Task connection(const std::vector<Operation> &operations)
{
    ncclComm_t comm = operations[0].comm;
    std::set<std::pair<int, Note::Kind>> needed;
    for (const Operation &operation : operations) {
        Note::Kind kind = operation.collective         ? Note::kWillShare
                          : operation.transfer.sending ? Note::kWillSend
                                                       : Note::kWillReceive;
        for (int peer = 0; peer < comm->size; peer++) {
            if (peer != comm->rank && (operation.collective || peer == operation.transfer.peer) &&
                !comm->peers[peer].connected[kind])
                needed.emplace(peer, kind);
        }
    }
    if (needed.empty())
        return {comm, nullptr};
    return {comm, [comm, needed] {
                for (auto [peer, kind] : needed)
                    tell(comm, peer, {kind});
                for (auto [peer, kind] : needed) {
                    SIM_TRY(hear(comm, peer, answerTo(kind)));
                    comm->peers[peer].connected[kind] = true;
                }
                return ncclSuccess;
            }};
}

ncclResult_t launch(const std::vector<Operation> &operations)
{
    OnGpu onGpu(operations[0].comm, CU_STREAM_CAPTURE_MODE_GLOBAL);
    return launchKernelOf(operations) ? ncclUnhandledCudaError : ncclSuccess;
}

} // namespace sim
