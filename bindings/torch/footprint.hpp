// Which bytes of its storage a tensor touches.
#pragma once

#include <ATen/ATen.h>

namespace stagewire {

class Footprint {
public:
    explicit Footprint(const at::Tensor &tensor);

    // As offsets into the storage. `end` is past the last byte, and both are 0 for an empty tensor.
    int64_t start() const { return start_; }
    int64_t end() const { return end_; }

    // These two may say yes of strides that no slicing makes.
    bool mayOverlap(const Footprint &other) const;
    bool mayOverlapItself() const;

    // Such as "float32[4, 8]".
    std::string text() const;

private:
    struct Period {
        int64_t step = 0;  // divides every large stride
        int64_t width = 0; // of what the small strides reach
    };

    Period splitAt(int64_t large) const;

    int64_t start_ = 0, end_ = 0;
    at::ScalarType type_;
    at::DimVector sizes_, strides_; // strides in bytes, and none if it is contiguous
};

} // namespace stagewire
