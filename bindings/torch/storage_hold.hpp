// A tensor's memory while a transfer uses it. A Storage alone would not keep that, since resizing
// or sharing one frees its memory. Plain CPU memory outlives either, and any other storage cannot
// be resized meanwhile.
#pragma once

#include <ATen/ATen.h>

#include "stagewire.h"

namespace stagewire {

class StorageHold {
public:
    // Whether any transfer holds its storage.
    static bool covers(const at::Tensor &tensor);

    StorageHold() = default;
    // With `reserves`, the library refuses what overlaps the tensor meanwhile. Release with end()
    // or the destructor. Both may free memory, but take no GIL.
    StorageHold(const at::Tensor &tensor, sw_use_t use, bool reserves);
    StorageHold(StorageHold &&other) noexcept { *this = std::move(other); }
    StorageHold &operator=(StorageHold &&other) noexcept;
    ~StorageHold() { end(); }

    void end() noexcept;
    // For a CUDA tensor whose transfer the current stream follows. Its memory may then be freed.
    void endOnCurrentStream();
    // Whether the storage has other memory by now, which a receive has not filled.
    bool hasMoved() const { return storage_ && storage_->data() != memory_; }

private:
    // Its user keeps the storage alive, since dropping one can take the GIL.
    c10::StorageImpl *storage_ = nullptr;
    const void *memory_ = nullptr;
    sw_reservation_t *reservation_ = nullptr;
};

} // namespace stagewire
