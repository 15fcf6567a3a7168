/* What the C examples share: ending on an error, and joining a group through a directory. */
#pragma once

#include <stagewire.h>

#include <stdio.h>
#include <stdlib.h>

enum { TIMEOUT_MS = 30000 };

static inline void check(sw_status_t status)
{
    if (status != SW_OK) {
        fprintf(stderr, "%s\n", sw_last_error());
        exit(EXIT_FAILURE);
    }
}

static inline sw_group_t *join(const char *directory, int rank, int size)
{
    sw_store_t *store;
    check(sw_file_store_open(directory, &store));
    sw_group_config_t config = {.struct_size = sizeof config,
                                .store = store,
                                .rank = rank,
                                .size = size,
                                .timeout_ms = TIMEOUT_MS};
    sw_group_t *group;
    check(sw_group_create(&config, &group));
    sw_file_store_close(store);
    return group;
}
