/* Who moves transfers along, and who sleeps.
 *
 * A waiting caller does the work itself, since handing it to another thread costs more than a small
 * message does. The progress thread covers the time when no caller is inside the library. */
#pragma once

#include "engine/engine.h"

/* Hand any unfinished work to another thread and drop the lock. Returns `status`, with this
 * thread's error message intact. */
sw_status_t sw_engine_leave(sw_status_t status);
/* Make a slow call with the lock dropped. The engine does not stop meanwhile, but groups may close.
 */
sw_status_t sw_engine_unlocked(sw_status_t (*call)(void *), void *argument);

/* One bounded step on everything that can move. False if nothing did. */
bool sw_progress_step(void);

typedef enum sw_glance {
    SW_GLANCE_PENDING,
    SW_GLANCE_COMPLETE,
    SW_GLANCE_SETTLED, /* complete, with nothing to hand over: sw_engine_unlock() will do */
} sw_glance_t;

/* Watch only the sender's ring, for a microsecond or two, without telling the peers that we poll.
 * That saves a small message two trips of the doorbell between cores. */
sw_glance_t sw_progress_glance(sw_request_t *receive);

/* Make progress until `done`, which runs under the lock. The lock is dropped meanwhile.
 * SW_ERR_TIMEOUT comes without a message: the caller knows what it was waiting for. */
typedef bool (*sw_condition_fn)(void *argument);
sw_status_t sw_progress_until(sw_condition_fn done, void *argument, int64_t deadline);
/* The same on behalf of a request. It times out early if this process lacks the descriptors to move
 * that request; sw_shortage_check() has the message. */
sw_status_t sw_progress_for(const sw_request_t *request, sw_condition_fn done, void *argument,
                            int64_t deadline);

/* Called without the lock. Runs the application's interrupt hook. */
sw_status_t sw_check_interrupt(void);

void *sw_progress_thread(void *unused);
void sw_progress_kick(void);
/* As sw_engine_wake_by(), for a caller that may drop the lock without sw_engine_leave(). */
void sw_progress_wake_by(sw_timer_t timer, int64_t time);
