/* Notices a wait that has lasted STAGEWIRE_HANG_REPORT, and sees that one rank of the job reports
 * it.
 *
 * Every rank that has waited so long makes an inquiry, and then a claim, which spreads over the
 * links. After a moment the gravest finding with the longest chain is logged by its finder. */
#pragma once

#include "engine/engine.h"
#include "engine/frames.h"

/* Called by waiting and polling threads. Cheap, and does its work ten times a second at most. */
void sw_watchdog_look(int64_t now);
void sw_watchdog_on_claim(const sw_control_t *frame);
void sw_watchdog_on_timer(int64_t now);
/* Forget everything, as the engine stops or after a fork. */
void sw_watchdog_reset(bool forked);
