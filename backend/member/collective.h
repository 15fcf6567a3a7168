/* Numbers a group's collectives, so that reports and traces can show them. A foreign one is run by
 * other means, such as NCCL, and its caller ends it. */
#pragma once

#include "engine/group.h"

/* Makes a request that is not yet posted. Needs no lock. Release with sw_request_release(). */
sw_status_t sw_collective_new(const sw_request_ops_t *ops, sw_group_t *group, const char *name,
                              sw_request_t **request_out);
/* Put it in flight, as the group's next. */
void sw_collective_enter(sw_request_t *request);

extern const sw_request_ops_t sw_foreign_collective_ops;

sw_status_t sw_foreign_collective_post(sw_request_t *request);
/* Does nothing if it has ended. `only_queued` says that it is still running on a GPU. */
void sw_foreign_collective_end(sw_request_t *request, bool only_queued);
