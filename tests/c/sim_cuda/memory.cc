// Device memory. An address is a reservation that the host cannot touch; the bytes are elsewhere.
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "internal.h"

namespace sim {
namespace {

constexpr size_t kGranularity = 2 << 20;
constexpr int kAnyDevice = -1;

struct Range {
    char *bytes;
    size_t size;
    int owner;
    bool accessible;
};

std::mutex rangesLock;
auto &ranges = *new std::map<sw_device_pointer_t, Range>;

sw_device_pointer_t reserve(size_t size)
{
    return reinterpret_cast<uintptr_t>(
        mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

char *mapBytes(size_t size, int fd)
{
    int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    return static_cast<char *>(mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, 0));
}

bool addRange(sw_device_pointer_t address, const Range &range)
{
    std::lock_guard lock(rangesLock);
    return ranges.emplace(address, range).second;
}

Range takeRange(sw_device_pointer_t address)
{
    std::lock_guard lock(rangesLock);
    Range range = ranges.at(address);
    ranges.erase(address);
    return range;
}

// A file of whole pages, and one more byte for each of its GPU's ordinal.
int ownerOf(int fd)
{
    struct stat file{};
    return fstat(fd, &file) == 0
               ? static_cast<int>(static_cast<size_t>(file.st_size) % kGranularity)
               : -1;
}

} // namespace

char *resolve(sw_device_pointer_t address, size_t size)
{
    std::lock_guard lock(rangesLock);
    auto after = ranges.upper_bound(address);
    if (after == ranges.begin())
        return nullptr;
    const auto &[start, range] = *std::prev(after);
    return range.accessible && address + size <= start + range.size
               ? range.bytes + (address - start)
               : nullptr;
}

void copy(void *to, const void *from, size_t size)
{
    auto locate = [size](const void *address) {
        char *device = resolve(reinterpret_cast<uintptr_t>(address), size);
        return iovec{device ? device : const_cast<void *>(address), size};
    };
    // By system call: the thread sanitizer cannot see the ordering that another process provides.
    iovec target = locate(to), source = locate(from);
    if (syscall(SYS_process_vm_readv, getpid(), &target, 1, &source, 1, 0) !=
        static_cast<long>(size)) {
        std::fputs("simulated GPU: a copy met memory that is not mapped\n", stderr);
        std::abort();
    }
}

void *allocate(size_t size)
{
    sw_device_pointer_t address = reserve(size + 1);
    addRange(address, {mapBytes(size + 1, -1), size + 1, kAnyDevice, true});
    return reinterpret_cast<void *>(address);
}

void release(void *memory)
{
    Range range = takeRange(reinterpret_cast<uintptr_t>(memory));
    munmap(range.bytes, range.size); // the address stays reserved, so that a late copy is caught
}

void freeBlockingTheDriver(void *memory)
{
    blockDriverWhile(synchronizeAll);
    release(memory);
}

size_t mappedBytes()
{
    std::lock_guard lock(rangesLock);
    size_t total = 0;
    for (const auto &[address, range] : ranges)
        total += range.owner == kAnyDevice ? 0 : range.size;
    return total;
}

} // namespace sim

using namespace sim;

int cuMemHostRegister_v2(void *host, size_t size, unsigned flags)
{
    SIM_ENTER();
    Range range{static_cast<char *>(host), size, kAnyDevice,
                (flags & SW_CU_REGISTER_DEVICE_MAP) != 0};
    return addRange(reinterpret_cast<uintptr_t>(host), range) ? kSuccess : kAlreadyRegistered;
}

int cuMemHostUnregister(void *host)
{
    SIM_ENTER();
    takeRange(reinterpret_cast<uintptr_t>(host));
    return kSuccess;
}

int cuMemHostGetDevicePointer_v2(sw_device_pointer_t *address, void *host, unsigned)
{
    SIM_ENTER();
    *address = reinterpret_cast<uintptr_t>(host);
    return resolve(*address, 1) ? kSuccess : kInvalidValue;
}

int cuMemCreate(sw_device_memory_t *memory, size_t size, const sw_cu_allocation_t *allocation,
                unsigned long long)
{
    if (size % kGranularity != 0 || allocation->handle_types != SW_CU_HANDLE_POSIX_FD)
        return kInvalidValue;
    if (size > kLargestAllocation)
        return kOutOfMemory;
    int fd = memfd_create("sim-cuda", MFD_CLOEXEC);
    *memory = static_cast<sw_device_memory_t>(fd);
    return ftruncate(fd, static_cast<off_t>(size) + allocation->location.id) == 0 ? kSuccess
                                                                                  : kOutOfMemory;
}

int cuMemRelease(sw_device_memory_t memory)
{
    return close(static_cast<int>(memory)) == 0 ? kSuccess : kInvalidValue;
}

int cuMemExportToShareableHandle(void *fd, sw_device_memory_t memory, int, unsigned long long)
{
    *static_cast<int *>(fd) = dup(static_cast<int>(memory));
    return kSuccess;
}

int cuMemImportFromShareableHandle(sw_device_memory_t *memory, void *fd, int)
{
    int copied = dup(static_cast<int>(reinterpret_cast<intptr_t>(fd)));
    *memory = static_cast<sw_device_memory_t>(copied);
    return copied >= 0 ? kSuccess : kInvalidValue;
}

int cuMemAddressReserve(sw_device_pointer_t *address, size_t size, size_t, sw_device_pointer_t,
                        unsigned long long)
{
    *address = reserve(size);
    return kSuccess;
}

int cuMemAddressFree(sw_device_pointer_t, size_t)
{
    return kSuccess;
}

int cuMemMap(sw_device_pointer_t address, size_t size, size_t, sw_device_memory_t memory,
             unsigned long long)
{
    int fd = static_cast<int>(memory);
    return addRange(address, {mapBytes(size, fd), size, ownerOf(fd), false}) ? kSuccess
                                                                             : kInvalidValue;
}

int cuMemUnmap(sw_device_pointer_t address, size_t)
{
    release(reinterpret_cast<void *>(address));
    return kSuccess;
}

int cuMemSetAccess(sw_device_pointer_t address, size_t, const sw_cu_access_t *access, size_t)
{
    std::lock_guard lock(rangesLock);
    Range &range = ranges.at(address);
    if (range.owner != access->location.id && settingIs("SIM_CUDA_PEER_ACCESS", "0"))
        return kInvalidDevice;
    range.accessible = true;
    return kSuccess;
}
