/* Copies of bytes that another core wrote last, or will read next. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Picks the routine that fills a ring fastest. Zeroed, it is ready.
 *
 * An ordinary store first fetches its line from the reader. That is cheap while the two cores share
 * a cache, and otherwise several times slower than stores that skip the fetch. Which of those is
 * best differs between processors, and threads move, so the routines are timed now and then. */
typedef struct sw_copier {
    uint8_t routine, last_winner;
    int64_t bytes_until_trial;
} sw_copier_t;

void sw_copy(void *to, const void *from, size_t size);
/* With non-temporal stores, for part of a payload that no cache could hold. */
void sw_copy_past_cache(void *to, const void *from, size_t size);
/* Copy with the routine that is fastest now. `size` must be several KiB or more. */
void sw_copier_copy(sw_copier_t *copier, void *to, const void *from, size_t size);
