#include "footprint.hpp"

#include <algorithm>
#include <numeric>

#include "tensors.hpp"

namespace stagewire {

Footprint::Footprint(const at::Tensor &tensor)
    : type_(tensor.scalar_type()), sizes_(tensor.sizes().begin(), tensor.sizes().end())
{
    if (tensor.numel() == 0)
        return;
    int64_t item = tensor.element_size();
    start_ = tensor.storage_offset() * item;
    if (tensor.is_contiguous()) {
        end_ = start_ + tensor.numel() * item;
        return;
    }
    for (int64_t stride : tensor.strides())
        strides_.push_back(stride * item);
    end_ = start_ + splitAt(INT64_MAX).width;
}

Footprint::Period Footprint::splitAt(int64_t large) const
{
    if (strides_.empty())
        return {0, end_ - start_};
    Period period{0, static_cast<int64_t>(c10::elementSize(type_))};
    for (size_t dim = 0; dim < sizes_.size(); dim++) {
        if (sizes_[dim] > 1 && strides_[dim] >= large)
            period.step = std::gcd(period.step, strides_[dim]);
        else
            period.width += (sizes_[dim] - 1) * strides_[dim];
    }
    return period;
}

// Columns of one matrix interleave without touching: modulo the rows' stride they lie apart.
bool Footprint::mayOverlap(const Footprint &other) const
{
    auto lieApart = [&](int64_t large) {
        Period ours = splitAt(large), theirs = other.splitAt(large);
        int64_t step = std::gcd(ours.step, theirs.step);
        if (step == 0)
            return false;
        int64_t gap = ((other.start_ - start_) % step + step) % step;
        return gap >= ours.width && step - gap >= theirs.width;
    };
    return start_ < other.end_ && other.start_ < end_ &&
           std::none_of(strides_.begin(), strides_.end(), lieApart) &&
           std::none_of(other.strides_.begin(), other.strides_.end(), lieApart);
}

bool Footprint::mayOverlapItself() const
{
    for (size_t dim = 0; dim < strides_.size(); dim++) {
        // What the dimensions with no larger stride reach, without this one.
        int64_t inner = splitAt(strides_[dim] + 1).width - (sizes_[dim] - 1) * strides_[dim];
        if (sizes_[dim] > 1 && strides_[dim] < inner)
            return true;
    }
    return false;
}

std::string Footprint::text() const
{
    return tensorText({nullptr, sizes_.data(), static_cast<int>(sizes_.size()), dtypeOf(type_),
                       SW_MEMORY_CPU, 0, nullptr});
}

} // namespace stagewire
