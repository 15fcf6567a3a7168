// The address space. A device address is a reservation that the host cannot touch, and its bytes
// are at the same offset in a second reservation, its shadow.
#include <sys/mman.h>

#include "driver.h"

namespace sim {
namespace {

struct Reservation {
    size_t size;
    char *shadow;
};
using Reservations = std::map<CUdeviceptr, Reservation>;

constexpr int kUnbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

template <class Map>
auto entryAt(Map &map, CUdeviceptr address)
{
    auto after = map.upper_bound(address);
    if (after == map.begin())
        return map.end();
    auto entry = std::prev(after);
    return address - entry->first < entry->second.size ? entry : map.end();
}

} // namespace

CUdeviceptr reserveAddresses(size_t size)
{
    size_t alignment = size % kGranularity == 0 ? kGranularity : 1;
    void *front = mmap(nullptr, size + alignment, PROT_NONE, kUnbacked, -1, 0);
    void *shadow = mmap(nullptr, size, PROT_NONE, kUnbacked, -1, 0);
    if (front == MAP_FAILED || shadow == MAP_FAILED)
        return 0;
    CUdeviceptr address = (numberOf(front) + alignment - 1) / alignment * alignment;
    lasting<Reservations>()[address] = {size, static_cast<char *>(shadow)};
    return address;
}

// The addresses are never given out again, so that a late access is caught.
bool freeAddresses(CUdeviceptr address, size_t size)
{
    auto &reservations = lasting<Reservations>();
    auto found = reservations.find(address);
    if (found == reservations.end() || found->second.size != size || overlapsRange(address, size))
        return false;
    munmap(found->second.shadow, size);
    reservations.erase(found);
    return true;
}

char *shadowOf(CUdeviceptr address, size_t size)
{
    auto &reservations = lasting<Reservations>();
    auto found = entryAt(reservations, address);
    if (found == reservations.end() || size > found->first + found->second.size - address)
        return nullptr;
    return found->second.shadow + (address - found->first);
}

bool back(CUdeviceptr address, size_t size, int protection, int fd)
{
    char *shadow = shadowOf(address, size);
    return shadow && mmap(shadow, size, protection, MAP_FIXED | (fd < 0 ? kUnbacked : MAP_SHARED),
                          fd, 0) != MAP_FAILED;
}

Ranges::iterator rangeAt(CUdeviceptr address)
{
    return entryAt(ranges(), address);
}

bool overlapsRange(CUdeviceptr address, size_t size)
{
    return rangeAt(address) != ranges().end() ||
           ranges().lower_bound(address) != ranges().lower_bound(address + size);
}

bool covered(CUdeviceptr address, size_t size, unsigned mask)
{
    for (CUdeviceptr end = address + size; address < end;) {
        auto range = rangeAt(address);
        if (range == ranges().end() || !(range->second.reachedBy & mask))
            return false;
        address = range->first + range->second.size;
    }
    return true;
}

Memory kindAt(CUdeviceptr address)
{
    if (shadowOf(address, 1))
        return Memory::kDevice;
    return rangeAt(address) != ranges().end() ? Memory::kPinned : Memory::kPageable;
}

Memory kindOf(const void *address, int *gpu)
{
    Lock lock(driver().mutex);
    if (auto range = rangeAt(numberOf(address)); gpu && range != ranges().end())
        *gpu = range->second.gpu;
    return kindAt(numberOf(address));
}

bool reaches(int gpu, const void *address, size_t size)
{
    Lock lock(driver().mutex);
    return covered(numberOf(address), size, 1U << gpu);
}

char *bytesAt(const void *address, size_t size)
{
    Lock lock(driver().mutex);
    char *shadow = shadowOf(numberOf(address), 1);
    if (shadow && !covered(numberOf(address), size, kEveryGpu))
        die("a step met device memory that is not mapped");
    return shadow ? shadow : static_cast<char *>(pointerTo(numberOf(address)));
}

} // namespace sim
