/* The members of a new group exchange their records through a store. Called without the lock. */
#pragma once

#include "member/member_info.h"

/* How many members, from rank 0 on, get the table of records from the store. The rest get it from
 * each other, so that the store's traffic grows no faster than the group. */
int sw_rendezvous_readers(int group_size);

/* Returns once rank 0 has accepted every record. If this rank is one of the readers, `infos` then
 * holds them all, in rank order. */
sw_status_t sw_rendezvous(const sw_group_config_t *config, uint64_t group_id, int64_t deadline,
                          sw_member_info_t *infos);
