/* Lets the ranks that fail one after another all name the one that failed first.
 *
 * Whoever learns of a death or an abort tells every peer that it has a link with, ahead of any
 * failure of its own. A rank that a death has failed, and that then stays silent instead of
 * exiting, says that it is stranded, and those who wait for it give up. */
#pragma once

#include "engine/group.h"

/* `cause` is a whole sentence, such as "rank 3 aborted the group". */
void sw_loss_note(const sw_member_t *member, bool died, const char *cause);
/* Puts the first loss before this thread's error, if this member went after it. */
void sw_loss_add_context(const sw_member_t *member);
/* The job rank that a peer's failure in this group goes back to, or -1. `rank` is the member that
 * was needed, or SW_ANY_SOURCE. */
int sw_loss_first_rank(const sw_group_t *group, int rank);
/* Needs no lock. Sets what sw_last_lost_rank() gives on this thread. */
void sw_loss_blame(int job_rank);
/* False if the frame is malformed. */
bool sw_loss_on_rumour(const void *body, size_t size);
/* Tell a peer that has just dialled us what the others have been told. */
void sw_loss_brief(sw_peer_t *peer);

/* A peer may close its group because another has died, so both count. */
static inline bool sw_loss_is_of_a_peer(sw_status_t status)
{
    return status == SW_ERR_PEER_DIED || status == SW_ERR_PEER_LEFT;
}

/* A request has failed with this thread's error, or its caller is being told so. */
void sw_loss_note_setback(sw_status_t status);
/* A new request is posted after a setback. */
void sw_loss_carry_on(void);
/* A peer has gone. */
void sw_loss_review(void);
void sw_loss_on_timer(int64_t now);
/* Fails the group if this request waits for a stranded rank. True if it did. */
bool sw_loss_give_up_on_stranded(const sw_request_t *wait);
