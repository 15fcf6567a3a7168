/* Several transfers behind one request, which completes when all of them have. */
#pragma once

#include "engine/request.h"

/* Transfers that are not posted yet. Drafting needs no lock. */
typedef struct sw_draft {
    sw_group_t *group;
    sw_list_t parts;
    uint16_t microbatch; /* for the parts that are added; see sw_request_t */
    /* NULL, or a last check that sw_draft_post() makes under the lock. */
    sw_status_t (*check)(sw_group_t *group, sw_list_t *parts);
} sw_draft_t;

/* Release with sw_draft_clear(), sw_draft_post() or sw_compound_extend(). */
void sw_draft_init(sw_draft_t *draft, sw_group_t *group);
void sw_draft_clear(sw_draft_t *draft);
/* The draft owns the part, and `part_out` may be NULL. A part that is given a callback holds its
 * compound open until that callback calls sw_compound_resume(). Its context is freed with free() if
 * it is never posted. */
sw_status_t sw_draft_add(sw_draft_t *draft, sw_request_kind_t kind, const sw_tensor_t *tensor,
                         sw_route_t route, sw_request_t **part_out);

/* Called without the lock. Posts all of the draft or, if that or `drafting` has failed, none.
 * Release *compound_out with sw_request_release(). */
sw_status_t sw_draft_post(sw_draft_t *draft, sw_status_t drafting, sw_request_t **compound_out);

/* Post all of the draft as more parts, or none. Either way it is left empty. */
sw_status_t sw_compound_extend(sw_request_t *compound, sw_draft_t *draft);
/* Keep it open. Release with the next function. */
void sw_compound_hold(sw_request_t *compound);
/* End such a hold, or that of one part's callback. The compound may be freed. */
void sw_compound_resume(sw_request_t *compound);
/* Whether a value's structure has come, and its tensors' receives have yet to be posted. */
bool sw_compound_is_being_placed(const sw_request_t *compound);
