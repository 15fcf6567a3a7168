/* Numbers a group's pipelines, and finds out whether its members agree on their placements.
 *
 * A member declares each to the ranks on either side of it in a ring, ahead of the pipeline's
 * messages. Some such pair sees any disagreement, and the news then spreads from rank to rank. */
#pragma once

#include "engine/group.h"

/* As sw_pipeline_open(). What it keeps is released by sw_accord_close(). */
sw_status_t sw_accord_declare(sw_group_t *group, const char *name, const sw_placement_t *placement,
                              uint64_t *pipeline_out);
void sw_accord_close(sw_group_t *group);

/* An error if one of these parts belongs to a pipeline that members disagree on. */
sw_status_t sw_accord_check(sw_group_t *group, sw_list_t *parts);
/* False if the frame is malformed. */
bool sw_accord_on_frame(sw_group_t *group, const sw_control_t *frame, const char *body,
                        size_t size);

/* Such as "pipeline 2", or with its name. */
sw_text_t sw_accord_text(const sw_group_t *group, uint64_t pipeline);
