// A simulated NCCL. Ranks meet on Unix sockets, and a kernel is a step that moves bytes over them.
#pragma once

#include <cuda.h>
#include <nccl.h>

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "../services.h"

namespace sim {

// What the hosts of two ranks tell each other.
struct Note {
    enum Kind : int64_t { kHello, kSplit, kWillSend, kWillReceive, kWillShare, kGoodbye } kind;
    int64_t first = 0, second = 0;
};

enum Channel { kNotes, kPointToPoint, kCollective, kChannels };

struct Peer {
    int sockets[kChannels] = {-1, -1, -1};
    std::deque<Note> inbox;
    bool remote = false; // on another host
    bool connected[Note::kGoodbye] = {};
};

// The host's work for one outermost ncclGroupEnd(), which all of its communicators share.
struct Job {
    std::atomic<bool> aborted = false, joined = false, finished = false;
};

struct Factor {
    const void *onDevice;
    std::string bytes;
};

} // namespace sim

// It is never freed, so that a late call is caught.
struct ncclComm {
    int size = 0, rank = 0, device = 0;
    uint64_t hash = 0;
    bool blocking = true;
    CUcontext context = nullptr;
    CUevent lastKernel = nullptr;
    void *pinned = nullptr;
    std::vector<sim::Peer> peers;
    int listener = -1;
    uint64_t splits = 0;
    std::atomic<ncclComm_t> splitting = nullptr; // its parent, until it is open
    std::deque<sim::Factor> factors;

    std::atomic<ncclResult_t> state = ncclSuccess, networkError = ncclSuccess;
    std::atomic<bool> aborted = false, ended = false, suspended = false;
    std::mutex mutex; // for `job` and the inboxes
    std::shared_ptr<sim::Job> job;
    std::mutex runningKernel;

    std::atomic<int> kernelsInGraphs = 0; // it cannot end while there are any
    CUevent lastCapturedKernel = nullptr;
    cuuint64_t lastCapture = 0; // the one in which that was recorded
};

namespace sim {

// ---- wire.cc ----

// NCCL listens on the interface that NCCL_SOCKET_IFNAME names, or else on a public one. This idle
// socket shows which: 127.0.0.2 stands for every interface but loopback.
int listenOnInterface();
// Returns when every rank has come.
ncclResult_t meet(ncclComm_t comm);
void tell(ncclComm_t comm, int peer, const Note &note);
ncclResult_t hear(ncclComm_t comm, int peer, Note::Kind kind, Note *note = nullptr);
// Every rank's note, this one's included.
ncclResult_t share(ncclComm_t comm, const Note &own, std::vector<Note> &all);
void hangUp(ncclComm_t comm);
ncclResult_t networkErrorOf(ncclComm_t comm);

struct Transfer {
    int peer;
    bool sending;
    char *bytes;
    size_t size;
};
// For a kernel. All at once, and in order with each peer. False if it was aborted.
bool exchange(ncclComm_t comm, Channel channel, std::vector<Transfer> transfers);

// ---- group.cc ----

// Host work that may wait for other ranks.
struct Task {
    ncclComm_t comm;
    std::function<ncclResult_t()> run;
};

struct Operation {
    ncclComm_t comm;
    CUstream stream;
    std::function<void()> collective{};
    Transfer transfer{}; // if it is not a collective; its address is the device's
};

// Each joins the thread's open group, or else makes a group of its own.
ncclResult_t schedule(Task task);
ncclResult_t schedule(Operation operation);
ncclResult_t scheduleEnd(ncclComm_t comm);
ncclResult_t failGroup(ncclResult_t error);
void awaitJob(ncclComm_t comm);

// ---- kernel.cc ----

// The communicator's context and a capture mode, for a scope.
class OnGpu {
public:
    explicit OnGpu(ncclComm_t comm, CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED);
    ~OnGpu();
    OnGpu(const OnGpu &) = delete;
    OnGpu &operator=(const OnGpu &) = delete;

private:
    CUstreamCaptureMode mode_;
};

constexpr const char *kKernelName = "nccl";

// The first operation of its kind with a peer waits on the host for that peer's. Gives a task with
// nothing to run if there is none such. The operations are of one communicator.
Task connection(const std::vector<Operation> &operations);
ncclResult_t launch(const std::vector<Operation> &operations);

// ---- communicator.cc ----

// The communicator's error. Ends the process if no call may be made on it now.
ncclResult_t requireReady(ncclComm_t comm);
void reclaim(ncclComm_t comm);
int reportedVersion();

// ---- reduce.cc ----

size_t sizeOf(ncclDataType_t type);
using Reduction = std::function<std::string(const std::vector<std::string> &)>;
// Empty if the type or the operator is not simulated.
Reduction reduction(ncclComm_t comm, ncclDataType_t type, ncclRedOp_t op);

} // namespace sim

#define SIM_NCCL_ENTER() SIM_TRY(sim::failGroup(ncclResult_t(sim::intercept(__func__))))
