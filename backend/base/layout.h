/* A tensor's dtype and shape: what every message carries and every receive checks. */
#pragma once

#include "base/error.h"

#include <stdbool.h>

typedef struct sw_layout {
    const int64_t *shape; /* borrowed */
    int ndim;
    sw_dtype_t dtype;
    size_t size; /* bytes */
} sw_layout_t;

/* NULL if it is no sw_dtype_t. */
const char *sw_dtype_name(sw_dtype_t dtype);

/* Bytes of one element, for a checked dtype. */
static inline size_t sw_dtype_size(sw_dtype_t dtype)
{
#define SW_DTYPE_SIZE(constant, value, name, bytes) [constant] = (bytes),
    static const uint8_t sizes[] = {SW_DTYPE_LIST(SW_DTYPE_SIZE)};
#undef SW_DTYPE_SIZE
    return sizes[dtype];
}

/* Checks every field, so it also serves for layouts that come from a peer. */
sw_status_t sw_layout_init(sw_layout_t *layout, int dtype, int ndim, const int64_t *shape);

/* sw_layout_init() for a caller's tensor. It also checks `memory` and `data`. */
sw_status_t sw_layout_of(const sw_tensor_t *tensor, sw_layout_t *layout);

/* A copy whose shape lives in `storage`, which has room for layout->ndim extents. */
sw_layout_t sw_layout_copy(const sw_layout_t *layout, int64_t *storage);

/* As sw_tensor_fits(). Shapes may differ, since frameworks receive into flat buffers. */
bool sw_layout_fits(const sw_layout_t *a, const sw_layout_t *b);

/* For example "float32[4, 8]". */
sw_text_t sw_layout_text(const sw_layout_t *layout);
