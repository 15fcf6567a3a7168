/* A collective that fails may have sent some of its messages, which a later one must not take. So
 * it fails on every member, and so do all later ones in its queue. */
#pragma once

#include "collective/scheduler.h"

/* Fail collective `first` and those after it, with this thread's error. Members that disagree may
 * disagree on anything that follows, so SW_ERR_MISMATCH fails the whole group. */
void sw_failure_spread(sw_scheduler_t *scheduler, uint64_t first, sw_status_t status);
/* Fail the queued collectives that the recorded failure covers, such as one just posted. */
void sw_failure_apply(sw_scheduler_t *scheduler);
/* Post the failure to one member. */
void sw_failure_send(const sw_scheduler_t *scheduler, int rank);

/* A member that has died may have finished the collective first, so a death alone fails nothing. A
 * transfer with that member does. So does this check, for a collective of which we have sent
 * nothing yet, if that shows that the member cannot have finished. True if it failed the
 * collective. */
bool sw_failure_check_unstarted(sw_scheduler_t *scheduler, const sw_signature_t *signature);

bool sw_failure_on_frame(const sw_inbound_t *inbound);
