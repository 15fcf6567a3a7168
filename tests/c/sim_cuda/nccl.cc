#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "sim_cuda.h"
#include "sim_nccl.h"

namespace {

enum Result {
    kSuccess = 0,
    kSystemError = 2,
    kInvalidUsage = 5,
    kRemoteError = 6,
    kInProgress = 7
};
constexpr int kBuffered = 16 << 10;

std::atomic<bool> broken;
std::atomic<int> opened;

void require(bool rule, const char *text)
{
    if (!rule) {
        std::fprintf(stderr, "simulated NCCL: %s\n", text);
        std::abort();
    }
}

void nap()
{
    std::this_thread::sleep_for(std::chrono::microseconds(200));
}

struct Communicator {
    int rank = 0, socket = -1;
    bool connected = false;
    std::atomic<int> state = kInProgress;
    std::atomic<int> users = 0; // its threads and queued kernels
    std::atomic<bool> aborted = false;

    // False if it was aborted or broken first.
    bool transfer(char *bytes, size_t size, bool sending)
    {
        while (size > 0 && !aborted && !broken) {
            pollfd ready{socket, static_cast<short>(sending ? POLLOUT : POLLIN), 0};
            if (poll(&ready, 1, 1) == 0)
                continue;
            ssize_t moved = ready.revents & POLLHUP ? -1
                            : sending ? send(socket, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL)
                                      : recv(socket, bytes, size, MSG_DONTWAIT);
            if (moved > 0) {
                bytes += moved;
                size -= static_cast<size_t>(moved);
                continue;
            }
            if (ready.revents & POLLHUP && !std::getenv("SIM_NCCL_SILENT"))
                state = kRemoteError;
            nap();
        }
        return size == 0;
    }

    void meet(const sw_nccl_id_t &id)
    {
        sockaddr_un address{AF_UNIX, {}};
        std::memcpy(address.sun_path + 1, id.bytes, sizeof address.sun_path - 1);
        const auto *name = reinterpret_cast<const sockaddr *>(&address);
        int own = ::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
        require(own >= 0, "out of descriptors");
        if (rank == 0) {
            require(bind(own, name, sizeof address) == 0 && listen(own, 1) == 0, "an id is reused");
            while (!aborted && (socket = accept(own, nullptr, nullptr)) < 0)
                nap();
            close(own);
        } else {
            while (!aborted && connect(own, name, sizeof address) != 0)
                nap();
            socket = own;
        }
        setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &kBuffered, sizeof kBuffered);
    }

    // An error stands.
    void settle()
    {
        int busy = kInProgress;
        state.compare_exchange_strong(busy, kSuccess);
        users--;
    }
};

struct Operation {
    Communicator *communicator;
    void *data, *stream;
    size_t size;
    bool sending;

    void run() const
    {
        std::string bytes(size, '\0');
        if (sending)
            sim::copy(bytes.data(), data, size);
        communicator->transfer(bytes.data(), size, sending);
        if (!sending)
            sim::copy(data, bytes.data(), size);
        communicator->users--;
    }
};

thread_local std::vector<Operation> pending;
thread_local int groupDepth;

void launch(const std::vector<Operation> &operations, const std::set<Communicator *> &involved)
{
    char token = 0;
    bool alive = true;
    for (bool sending : {true, false}) {
        for (Communicator *each : involved)
            alive = alive && (each->connected || each->transfer(&token, 1, sending));
    }
    for (const Operation &operation : operations) {
        operation.communicator->users += alive;
        if (alive)
            sim::launch(operation.stream, [operation] { operation.run(); });
    }
    for (Communicator *each : involved) {
        each->connected = alive;
        if (!alive)
            each->state = kSystemError;
        each->settle();
    }
}

int enqueue(Operation operation, int type, int peer)
{
    char thread[16] = "";
    pthread_getname_np(pthread_self(), thread, sizeof thread);
    require(std::strncmp(thread, "sw-", 3) != 0, "a launch from a background thread");
    require(groupDepth > 0 && type == SW_NCCL_UINT8, "only groups of bytes are simulated");
    require(peer == 1 - operation.communicator->rank, "the wrong peer");
    require(!operation.communicator->aborted, "a call after the abort");
    require(operation.communicator->state != kInProgress, "a call on a busy communicator");
    if (int state = operation.communicator->state; state != kSuccess)
        return state;
    pending.push_back(operation);
    return kSuccess;
}

} // namespace

void sim::breakNccl()
{
    broken = true;
}

int sim::openCommunicators()
{
    return opened;
}

const char *ncclGetErrorString(int result)
{
    return result == kInvalidUsage  ? "invalid usage"
           : result == kRemoteError ? "remote process exited or there was a network error"
                                    : "unhandled system error";
}

const char *ncclGetLastError(void *)
{
    return "simulated";
}

int ncclGetUniqueId(sw_nccl_id_t *id)
{
    std::random_device random;
    *id = {};
    std::snprintf(id->bytes, sizeof id->bytes, "sim-nccl-%x-%x", random(), random());
    return kSuccess;
}

int ncclCommInitRankConfig(void **handle, int size, sw_nccl_id_t id, int rank, void *options)
{
    const auto *config = static_cast<const sw_nccl_config_t *>(options);
    require(size == 2 && config->magic == 0xcafebeef && config->blocking == 0,
            "only non-blocking pairs are simulated");
    auto *communicator = new Communicator{.rank = rank, .users = 1};
    *handle = communicator;
    opened++;
    std::thread([communicator, id] {
        if (std::getenv("SIM_NCCL_REFUSE"))
            communicator->state = kInvalidUsage;
        else
            communicator->meet(id);
        communicator->settle();
    }).detach();
    return kInProgress;
}

int ncclCommGetAsyncError(void *handle, int *state)
{
    *state = broken ? kSystemError : static_cast<Communicator *>(handle)->state.load();
    return kSuccess;
}

int ncclCommAbort(void *handle)
{
    std::unique_ptr<Communicator> communicator(static_cast<Communicator *>(handle));
    communicator->aborted = true;
    while (communicator->users > 0)
        nap();
    close(communicator->socket);
    opened--;
    return kSuccess;
}

int ncclGroupStart()
{
    groupDepth++;
    return kSuccess;
}

int ncclGroupEnd()
{
    if (--groupDepth > 0 || pending.empty())
        return kSuccess;
    std::set<Communicator *> involved;
    for (const Operation &operation : pending)
        involved.insert(operation.communicator);
    for (Communicator *each : involved) {
        each->state = kInProgress;
        each->users++;
    }
    std::thread(launch, std::exchange(pending, {}), involved).detach();
    return kInProgress;
}

int ncclSend(const void *data, size_t size, int type, int peer, void *handle, void *stream)
{
    return enqueue(
        {static_cast<Communicator *>(handle), const_cast<void *>(data), stream, size, true}, type,
        peer);
}

int ncclRecv(void *data, size_t size, int type, int peer, void *handle, void *stream)
{
    return enqueue({static_cast<Communicator *>(handle), data, stream, size, false}, type, peer);
}
