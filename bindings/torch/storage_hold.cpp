#include "storage_hold.hpp"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <pthread.h>

#include <mutex>
#include <unordered_map>

#include "errors.hpp"
#include "tensors.hpp"

namespace stagewire {
namespace {

// One allocation that is held.
struct Block {
    int holds = 0;
    c10::StorageImpl *frozen = nullptr;     // to be made resizable again
    c10::DeleterFnPtr freeOrphan = nullptr; // set once its storage has let go of it
};

struct Ledger {
    std::mutex mutex;
    std::unordered_map<const void *, Block> blocks;
    const c10::DeleterFnPtr plainFree = c10::GetDefaultCPUAllocator()->raw_deleter();
};

// Never destroyed, since tensors are freed during exit, and in a forked child.
Ledger &ledger()
{
    static Ledger *const instance = [] {
        auto unlock = [] { ledger().mutex.unlock(); };
        pthread_atfork([] { ledger().mutex.lock(); }, unlock, unlock);
        return new Ledger;
    }();
    return *instance;
}

// Ordinary CPU memory is torch's, or recycled by the library.
enum class Origin : uint8_t { Torch, Library };

c10::DeleterFnPtr plainDeleter(Origin origin)
{
    return origin == Origin::Torch ? ledger().plainFree : sw_buffer_free;
}

// It stays a storage's deleter for good: changing back could race with a resize on another thread.
template <Origin From>
void freeUnlessHeld(void *memory)
{
    Ledger &all = ledger();
    {
        std::lock_guard lock(all.mutex);
        if (auto block = all.blocks.find(memory); block != all.blocks.end()) {
            block->second.freeOrphan = plainDeleter(From);
            return;
        }
    }
    plainDeleter(From)(memory);
}

template <Origin From>
bool deferFreeing(at::DataPtr &memory)
{
    return memory.get_deleter() == freeUnlessHeld<From> ||
           (memory.get() == memory.get_context() &&
            memory.compare_exchange_deleter(plainDeleter(From), freeUnlessHeld<From>));
}

// Other allocators recognise their memory by its deleter, so theirs must stay.
void secure(c10::StorageImpl &storage, Block &block)
{
    at::DataPtr &memory = storage._mutable_data_ptr_no_checks();
    if (deferFreeing<Origin::Torch>(memory) || deferFreeing<Origin::Library>(memory))
        return;
    // Shared memory has no allocator, so it cannot be resized, nor be made resizable again.
    if (storage.resizable() && storage.allocator() && !block.frozen) {
        storage.set_resizable(false);
        block.frozen = &storage;
    }
}

} // namespace

bool StorageHold::covers(const at::Tensor &tensor)
{
    const void *memory = tensor.storage().data();
    std::lock_guard lock(ledger().mutex);
    return ledger().blocks.contains(memory);
}

StorageHold::StorageHold(const at::Tensor &tensor, sw_use_t use, bool reserves)
{
    if (tensor.numel() == 0)
        return;
    c10::StorageImpl *storage = tensor.storage().unsafeGetStorageImpl();
    // A copy-on-write tensor gets its own memory now, not under the receive.
    memory_ = use == SW_USE_SEND ? storage->data() : storage->mutable_data();
    if (reserves) {
        sw_view_t view = viewOf(tensor);
        check(sw_memory_reserve(&view, use, &reservation_));
    }
    std::lock_guard lock(ledger().mutex);
    Block &block = ledger().blocks[memory_];
    block.holds++;
    storage_ = storage;
    secure(*storage, block);
}

StorageHold &StorageHold::operator=(StorageHold &&other) noexcept
{
    end();
    storage_ = std::exchange(other.storage_, nullptr);
    memory_ = other.memory_;
    reservation_ = other.reservation_;
    return *this;
}

void StorageHold::end() noexcept
{
    c10::StorageImpl *storage = std::exchange(storage_, nullptr);
    if (!storage)
        return;
    sw_memory_release(reservation_);
    Ledger &all = ledger();
    std::unique_lock lock(all.mutex);
    auto found = all.blocks.find(memory_);
    Block &block = found->second;
    if (--block.holds > 0)
        return;
    // Any other storage with this memory may be gone, and this one may have been shared since.
    if (block.frozen == storage && storage->allocator())
        storage->set_resizable(true);
    c10::DeleterFnPtr freeOrphan = block.freeOrphan;
    all.blocks.erase(found);
    lock.unlock();
    if (freeOrphan)
        freeOrphan(const_cast<void *>(memory_));
}

void StorageHold::endOnCurrentStream()
{
    if (storage_ && storage_->device_type() == c10::kCUDA)
        c10::impl::VirtualGuardImpl(c10::kCUDA)
            .recordDataPtrOnStream(storage_->data_ptr(), currentStream(storage_->device()));
    end();
}

} // namespace stagewire
