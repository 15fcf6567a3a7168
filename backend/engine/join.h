/* Making a group, from its id to its table of members. */
#pragma once

#include "engine/group.h"

/* Called without the lock, and described in stagewire.h. */
sw_status_t sw_group_join(const sw_group_config_t *config, sw_group_t **group_out);
/* The next bytes of the table of cards. False if they do not fit. */
bool sw_group_on_table(sw_group_t *group, const void *bytes, size_t size);
