// Sends, receives and collectives.
#include <pthread.h>

#include "communicator.h"

namespace sim {
namespace {

using Inputs = std::vector<std::string>;

struct Span {
    const void *address;
    size_t size;
};

ncclResult_t admit(ncclComm_t comm, std::initializer_list<Span> spans)
{
    // Launches at arbitrary moments can deadlock against other communicators' kernels.
    char thread[16] = "";
    pthread_getname_np(pthread_self(), thread, sizeof thread);
    if (std::string_view(thread).starts_with("sw-"))
        die("an NCCL launch from one of Stagewire's own threads");
    SIM_TRY(requireReady(comm));
    for (const Span &span : spans) {
        if (!reaches(comm->device, span.address, span.size))
            return failGroup(ncclInvalidArgument);
    }
    return ncclSuccess;
}

ncclResult_t transfer(Span data, bool sending, int peer, ncclComm_t comm, CUstream stream)
{
    SIM_TRY(admit(comm, {data}));
    if (peer < 0 || peer >= comm->size)
        return failGroup(ncclInvalidArgument);
    auto *bytes = static_cast<char *>(const_cast<void *>(data.address));
    return schedule(
        Operation{.comm = comm, .stream = stream, .transfer = {peer, sending, bytes, data.size}});
}

// Every rank gets `share` bytes from every rank, and makes its own output of them. A rank with no
// input gives zeros.
ncclResult_t collective(Span input, size_t share, Span output, ncclComm_t comm, CUstream stream,
                        const Reduction &combine)
{
    SIM_TRY(admit(comm, {input, output}));
    if (!combine)
        return failGroup(ncclInvalidArgument);
    auto run = [=] {
        Inputs inputs(comm->size, std::string(share, '\0'));
        copy(inputs[comm->rank].data(), input.address, input.size);
        std::vector<Transfer> transfers;
        for (int peer = 0; peer < comm->size; peer++) {
            if (peer == comm->rank)
                continue;
            transfers.push_back({peer, true, inputs[comm->rank].data(), share});
            transfers.push_back({peer, false, inputs[peer].data(), share});
        }
        if (exchange(comm, kCollective, std::move(transfers)) && output.size > 0)
            copy(const_cast<void *>(output.address), combine(inputs).data(), output.size);
    };
    return schedule(Operation{.comm = comm, .stream = stream, .collective = run});
}

// The same part of every input.
Inputs parts(Inputs inputs, size_t number, size_t size)
{
    for (std::string &input : inputs)
        input = input.substr(number * size, size);
    return inputs;
}

std::string joined(const Inputs &inputs)
{
    std::string all;
    for (const std::string &input : inputs)
        all += input;
    return all;
}

} // namespace
} // namespace sim

using namespace sim;

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    SIM_NCCL_ENTER();
    return transfer({data, count * sizeOf(type)}, true, peer, comm, stream);
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    SIM_NCCL_ENTER();
    return transfer({data, count * sizeOf(type)}, false, peer, comm, stream);
}

ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    SIM_NCCL_ENTER();
    size_t size = count * sizeOf(type);
    return collective({in, size}, size, {out, size}, comm, stream, reduction(comm, type, op));
}

ncclResult_t ncclReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    SIM_NCCL_ENTER();
    size_t size = count * sizeOf(type);
    return collective({in, size}, size, {out, comm->rank == root ? size : 0}, comm, stream,
                      reduction(comm, type, op));
}

ncclResult_t ncclReduceScatter(const void *in, void *out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    SIM_NCCL_ENTER();
    size_t part = count * sizeOf(type), whole = part * comm->size;
    Reduction reduce = reduction(comm, type, op);
    Reduction ownPart = [=](const Inputs &all) { return reduce(parts(all, comm->rank, part)); };
    return collective({in, whole}, whole, {out, part}, comm, stream, reduce ? ownPart : nullptr);
}

ncclResult_t ncclBroadcast(const void *in, void *out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream)
{
    SIM_NCCL_ENTER();
    size_t size = count * sizeOf(type);
    return collective({in, comm->rank == root ? size : 0}, size, {out, size}, comm, stream,
                      [=](const Inputs &all) { return all.at(root); });
}

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream)
{
    return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    SIM_NCCL_ENTER();
    size_t part = count * sizeOf(type);
    return collective({in, part}, part, {out, part * comm->size}, comm, stream, joined);
}

ncclResult_t ncclGather(const void *in, void *out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream)
{
    SIM_NCCL_ENTER();
    size_t part = count * sizeOf(type);
    return collective({in, part}, part, {out, comm->rank == root ? part * comm->size : 0}, comm,
                      stream, joined);
}

ncclResult_t ncclAlltoAll(const void *in, void *out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream)
{
    SIM_NCCL_ENTER();
    size_t part = count * sizeOf(type), whole = part * comm->size;
    return collective({in, whole}, whole, {out, whole}, comm, stream,
                      [=](const Inputs &all) { return joined(parts(all, comm->rank, part)); });
}
