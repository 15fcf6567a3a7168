/* Remembers the receives of verbs that were withdrawn after they had also sent. Retrying such a
 * verb would send its tensor twice. */
#pragma once

#include "engine/group.h"

/* Release with sw_half_verb_close(). */
void sw_half_verb_note(sw_group_t *group, const sw_request_t *part);
/* For a verb about to be posted: an error if it sends with such a receive. */
sw_status_t sw_half_verb_check(sw_group_t *group, sw_list_t *parts);
void sw_half_verb_close(sw_group_t *group);
