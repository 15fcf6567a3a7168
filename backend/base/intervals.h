/* An intrusive set of address ranges, which may overlap. A NULL root is the empty set. Operations
 * take logarithmic time, and inserting cannot fail. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct sw_interval {
    uintptr_t start, end; /* set by the caller; `end` is past the last byte */
    struct sw_interval *below, *above;
    uintptr_t last_end; /* in this subtree */
} sw_interval_t;

/* The caller owns `interval`, and keeps it alive until it is removed. */
void sw_intervals_insert(sw_interval_t **root, sw_interval_t *interval);
void sw_intervals_remove(sw_interval_t **root, sw_interval_t *interval);

/* The lowest member that overlaps `wanted` and that `accept` takes; NULL if there is none. */
typedef bool (*sw_interval_filter_fn)(const sw_interval_t *member, const sw_interval_t *wanted);
sw_interval_t *sw_intervals_find(sw_interval_t *root, const sw_interval_t *wanted,
                                 sw_interval_filter_fn accept);
