#include "base/footprint.h"

/* A footprint seen as runs of `width` bytes, which start at multiples of `step` from its first. */
typedef struct runs {
    int64_t step, width;
} runs_t;

static int64_t gcd(int64_t a, int64_t b)
{
    return b ? gcd(b, a % b) : a;
}

static int64_t stride_of(const sw_footprint_t *footprint, int dim)
{
    return footprint->strides[dim] * (int64_t)sw_dtype_size(footprint->layout.dtype);
}

/* Strides of at least `large` bytes make the step, and the others the width. */
static runs_t runs_of(const sw_footprint_t *footprint, int64_t large)
{
    const sw_layout_t *layout = &footprint->layout;
    if (!footprint->strides)
        return (runs_t){0, (int64_t)layout->size};
    runs_t runs = {0, (int64_t)sw_dtype_size(layout->dtype)};
    for (int dim = 0; dim < layout->ndim; dim++) {
        if (layout->shape[dim] > 1 && stride_of(footprint, dim) >= large)
            runs.step = gcd(runs.step, stride_of(footprint, dim));
        else
            runs.width += (layout->shape[dim] - 1) * stride_of(footprint, dim);
    }
    return runs;
}

sw_footprint_t sw_footprint_of(const void *data, sw_layout_t layout, const int64_t *strides)
{
    sw_footprint_t footprint = {{.start = (uintptr_t)data}, layout, strides};
    footprint.range.end = (uintptr_t)data + (uintptr_t)runs_of(&footprint, INT64_MAX).width;
    return footprint;
}

/* Columns of one matrix interleave without touching: modulo the rows' stride they lie apart. */
static bool lie_apart_by_a_stride_of(const sw_footprint_t *a, const sw_footprint_t *b)
{
    for (int dim = 0; a->strides && dim < a->layout.ndim; dim++) {
        runs_t ours = runs_of(a, stride_of(a, dim)), theirs = runs_of(b, stride_of(a, dim));
        int64_t step = gcd(ours.step, theirs.step);
        int64_t gap = step ? ((int64_t)(b->range.start - a->range.start) % step + step) % step : 0;
        if (gap >= ours.width && step - gap >= theirs.width)
            return true;
    }
    return false;
}

bool sw_footprints_may_touch(const sw_footprint_t *a, const sw_footprint_t *b)
{
    return !lie_apart_by_a_stride_of(a, b) && !lie_apart_by_a_stride_of(b, a);
}
