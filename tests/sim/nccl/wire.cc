// The sockets between ranks, and what a rank sees when another goes.
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <set>
#include <thread>

#include "communicator.h"

namespace sim {
namespace {

// A send that is larger than about twice this holds its stream until it is received.
constexpr int kBufferedBytes = 16 << 10;
constexpr int kAbortCheckMs = 2;

std::atomic<bool> networkBroken;

bool isStopped(ncclComm_t comm)
{
    ncclComm_t parent = comm->splitting;
    return comm->aborted || (parent && parent->aborted);
}

void nap()
{
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

bool awaitReadable(ncclComm_t comm, int socket)
{
    pollfd readable{socket, POLLIN, 0};
    while (!isStopped(comm) && poll(&readable, 1, kAbortCheckMs) <= 0) {
    }
    return !isStopped(comm);
}

int newSocket(int family = AF_UNIX)
{
    int made = socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (made < 0)
        die("NCCL is out of descriptors");
    return made;
}

bool atAddressOf(ncclComm_t comm, int rank, int socket, decltype(&connect) call)
{
    sockaddr_un address{AF_UNIX, {}};
    std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "sim-nccl-%" PRIx64 "-%d",
                  comm->hash, rank);
    return call(socket, reinterpret_cast<sockaddr *>(&address), sizeof address) == 0;
}

void dialLowerRanks(ncclComm_t comm)
{
    for (int i = 0; i < comm->rank * kChannels; i++) {
        int peer = i / kChannels, label[] = {comm->rank, i % kChannels};
        int dialled = comm->peers[peer].sockets[i % kChannels] = newSocket();
        while (!isStopped(comm) && !atAddressOf(comm, peer, dialled, connect))
            nap();
        send(dialled, label, sizeof label, MSG_NOSIGNAL);
    }
}

void acceptHigherRanks(ncclComm_t comm, int listener)
{
    int left = (comm->size - 1 - comm->rank) * kChannels;
    while (left > 0 && awaitReadable(comm, listener)) {
        int accepted = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC), label[2];
        if (awaitReadable(comm, accepted) &&
            recv(accepted, label, sizeof label, MSG_WAITALL) == sizeof label) {
            comm->peers.at(label[0]).sockets[label[1]] = accepted;
            left--;
        } else {
            close(accepted);
        }
    }
}

// False if the peer has gone, and all of its notes have been read.
bool readNotes(ncclComm_t comm, Peer &peer)
{
    std::lock_guard lock(comm->mutex);
    for (Note note{};;) {
        ssize_t count = recv(peer.sockets[kNotes], &note, sizeof note, MSG_DONTWAIT);
        if (count != sizeof note)
            return count < 0 && errno == EAGAIN;
        peer.inbox.push_back(note);
    }
}

bool findNote(ncclComm_t comm, Peer &peer, Note::Kind kind, Note *note)
{
    std::lock_guard lock(comm->mutex);
    auto found = std::ranges::find(peer.inbox, kind, &Note::kind);
    if (found == peer.inbox.end())
        return false;
    if (note)
        *note = *found;
    if (kind != Note::kGoodbye)
        peer.inbox.erase(found);
    return true;
}

// Only the network tells of a rank's end. On one host the others just spin.
void noticeLoss(ncclComm_t comm, const Peer &peer)
{
    if (peer.remote && setting("SIM_NCCL_SILENT") == "0")
        comm->networkError = ncclRemoteError;
}

// A send's kernel ends before its bytes have left the host, so only a proper close delivers them.
bool lostItsBytes(ncclComm_t comm, Peer &peer)
{
    pollfd ended{peer.sockets[kNotes], 0, 0};
    if (!peer.remote || poll(&ended, 1, 0) <= 0)
        return false;
    readNotes(comm, peer);
    return !findNote(comm, peer, Note::kGoodbye, nullptr);
}

// False if it can never end.
bool advance(ncclComm_t comm, Channel channel, Transfer &transfer)
{
    Peer &peer = comm->peers[transfer.peer];
    if (networkErrorOf(comm) || (channel == kPointToPoint && lostItsBytes(comm, peer)))
        return false;
    int socket = peer.sockets[channel];
    ssize_t count = transfer.sending
                        ? send(socket, transfer.bytes, transfer.size, MSG_DONTWAIT | MSG_NOSIGNAL)
                        : recv(socket, transfer.bytes, transfer.size, MSG_DONTWAIT);
    if (count <= 0)
        return count < 0 && errno == EAGAIN;
    transfer.bytes += count;
    transfer.size -= count;
    return true;
}

} // namespace

ncclResult_t networkErrorOf(ncclComm_t comm)
{
    return networkBroken ? ncclSystemError : comm->networkError.load();
}

int listenOnInterface()
{
    const char *named = std::getenv("NCCL_SOCKET_IFNAME");
    bool loopback = named && std::set<std::string_view>{"lo", "=lo"}.contains(named);
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK + !loopback)}, {}};
    int listener = newSocket(AF_INET);
    if (bind(listener, reinterpret_cast<sockaddr *>(&address), sizeof address) != 0 ||
        listen(listener, 0) != 0)
        die("NCCL cannot listen on loopback");
    return listener;
}

ncclResult_t meet(ncclComm_t comm)
{
    comm->peers.resize(comm->size);
    int listener = newSocket();
    if (!atAddressOf(comm, comm->rank, listener, bind) || listen(listener, SOMAXCONN) != 0)
        die("an NCCL id is used twice");
    dialLowerRanks(comm);
    acceptHigherRanks(comm, listener);
    close(listener);
    if (isStopped(comm))
        return ncclInternalError;
    for (Peer &peer : comm->peers)
        setsockopt(peer.sockets[kPointToPoint], SOL_SOCKET, SO_SNDBUF, &kBufferedBytes,
                   sizeof kBufferedBytes);
    return ncclSuccess;
}

void tell(ncclComm_t comm, int peer, const Note &note)
{
    send(comm->peers[peer].sockets[kNotes], &note, sizeof note, MSG_NOSIGNAL);
}

ncclResult_t hear(ncclComm_t comm, int rank, Note::Kind kind, Note *note)
{
    for (Peer &peer = comm->peers[rank]; !isStopped(comm);) {
        bool present = readNotes(comm, peer);
        if (findNote(comm, peer, kind, note))
            return ncclSuccess;
        if (!present)
            noticeLoss(comm, peer);
        SIM_TRY(networkErrorOf(comm));
        pollfd readable{present ? peer.sockets[kNotes] : -1, POLLIN, 0};
        poll(&readable, 1, kAbortCheckMs);
    }
    return ncclInternalError;
}

ncclResult_t share(ncclComm_t comm, const Note &own, std::vector<Note> &all)
{
    all.assign(comm->size, own);
    for (int peer = 0; peer < comm->size; peer++) {
        if (peer != comm->rank)
            tell(comm, peer, own);
    }
    for (int peer = 0; peer < comm->size; peer++) {
        if (peer != comm->rank)
            SIM_TRY(hear(comm, peer, own.kind, &all[peer]));
    }
    return ncclSuccess;
}

void hangUp(ncclComm_t comm)
{
    for (int rank = 0; rank < std::ssize(comm->peers); rank++) {
        if (!comm->aborted && rank != comm->rank)
            tell(comm, rank, {Note::kGoodbye});
        for (int socket : comm->peers[rank].sockets) {
            if (socket >= 0)
                close(socket);
        }
    }
    comm->peers.clear();
    close(comm->listener);
}

bool exchange(ncclComm_t comm, Channel channel, std::vector<Transfer> transfers)
{
    while (!comm->aborted && gpuRuns()) {
        std::set<std::pair<int, bool>> busy;
        std::vector<pollfd> awaited;
        for (Transfer &each : transfers) {
            if (each.size == 0 || busy.contains({each.peer, each.sending}))
                continue;
            bool possible = advance(comm, channel, each);
            if (!possible)
                noticeLoss(comm, comm->peers[each.peer]);
            if (each.size == 0)
                continue;
            busy.emplace(each.peer, each.sending);
            awaited.push_back({possible ? comm->peers[each.peer].sockets[channel] : -1,
                               static_cast<short>(each.sending ? POLLOUT : POLLIN), 0});
        }
        if (busy.empty())
            return true;
        poll(awaited.data(), awaited.size(), kAbortCheckMs);
    }
    return false;
}

} // namespace sim

void simBreakNccl()
{
    sim::networkBroken = true;
}
