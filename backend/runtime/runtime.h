/* Starts the engine for the first group, stops it after the last, and keeps it out of a forked
 * child. All of these are called without the lock. */
#pragma once

#include "stagewire.h"

#include <stdbool.h>

/* As sw_group_create(), and as sw_group_close() or, without `flush`, sw_group_abort(). */
sw_status_t sw_runtime_join(const sw_group_config_t *config, sw_group_t **group_out);
sw_status_t sw_runtime_leave(sw_group_t *group, bool flush);
/* Stops the engine if the last group has closed and its remaining requests have ended. */
void sw_runtime_stop_if_unused(void);

/* Give the engine the only lists of transports, paths, frame handlers and modules; in tables.c. */
void sw_tables_install(void);
