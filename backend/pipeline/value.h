/* A value's structure as bytes: everything but its tensors' data. Needs no lock.
 *
 * The encoding is 64-bit words, so that shapes and strings are read in place: the tag of the first
 * tensor's message, the number of items, and then for each item a word that holds its kind and
 *
 *   bool, int            the number          float, complex       one double, or two
 *   list, tuple, dict    the length          string, bytes, big   the size, and the bytes padded
 *   tensor               the extents; its dtype, memory and ndim share the kind's word
 *   object               its type's name, as a string's bytes */
#pragma once

#include "stagewire.h"

#include <stdbool.h>

static inline bool sw_kind_has_bytes(sw_kind_t kind)
{
    return kind == SW_KIND_STRING || kind == SW_KIND_BYTES || kind == SW_KIND_BIG_INT ||
           kind == SW_KIND_OBJECT;
}

/* Checks the value. Release *bytes_out with sw_buffer_free(). */
sw_status_t sw_value_encode(const sw_value_t *value, int64_t first_tag, void **bytes_out,
                            size_t *size_out);

/* Checks the bytes, which came from sw_buffer_new(). On success the value takes them over; release
 * it with sw_value_free(). */
sw_status_t sw_value_decode(void *bytes, size_t size, sw_value_t **value_out,
                            int64_t *first_tag_out);
