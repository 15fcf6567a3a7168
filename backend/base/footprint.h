/* Which bytes a tensor touches, for any strides that are not negative. */
#pragma once

#include "base/intervals.h"
#include "base/layout.h"

typedef struct sw_footprint {
    sw_interval_t range; /* from its first byte to past its last */
    sw_layout_t layout;
    const int64_t *strides; /* borrowed; in elements, or NULL if every byte of the range counts */
} sw_footprint_t;

/* The layout must have at least one element. */
sw_footprint_t sw_footprint_of(const void *data, sw_layout_t layout, const int64_t *strides);

/* Whether two footprints whose ranges overlap share a byte. Exact for slices of one tensor; other
 * strides may give a false positive. */
bool sw_footprints_may_touch(const sw_footprint_t *a, const sw_footprint_t *b);
