/* The file of a trace. It is written and never mapped: any process may cut it short, and a store to
 * a mapping past its end raises SIGBUS. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <sys/types.h>

typedef struct sw_trace_file {
    int fd;
    off_t used, size; /* the rest is zeros, by which a reader knows an unfinished trace */
} sw_trace_file_t;

/* Makes the directories too. Release with sw_trace_file_close(), also after a failure. */
sw_status_t sw_trace_file_create(sw_trace_file_t *file, char *path);
/* Fails if the disk is full, or if someone else has changed the file's size. */
sw_status_t sw_trace_file_append(sw_trace_file_t *file, const void *bytes, size_t size);
/* Drops the zeros. False, with errno set, if they stay. */
bool sw_trace_file_close(sw_trace_file_t *file);
