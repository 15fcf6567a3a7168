/* Static variables that belong to one run of the engine. */
#pragma once

#include "base/error.h"

/* Marks such a variable. It gets its initial value again as the engine starts, and in a forked
 * child, which has none of the threads and mappings that it may refer to. Whatever it points to is
 * not freed. */
#define SW_STATE __attribute__((used, section("sw_state")))

/* The first call notes the values, and later ones bring them back. No other thread may be using
 * them. */
sw_status_t sw_state_reset(void);
