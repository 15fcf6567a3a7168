/* Timers. They fire under the lock, on whichever thread is making progress. */
#pragma once

#include "engine/engine.h"

/* A one-shot timer. Declare it SW_STATE, in the file that uses it. */
typedef struct sw_timer {
    void (*fire)(int64_t now);
    int64_t at;            /* SW_NEVER while it is not set */
    struct sw_timer *next; /* among those that have ever been set */
    bool listed;
} sw_timer_t;

#define SW_TIMER(function) {.fire = (function), .at = SW_NEVER}

/* Release with sw_timers_close(), also after a failure. */
sw_status_t sw_timers_open(void);
void sw_timers_close(void);

/* Have it fire by `time`, unless it is set to fire sooner. */
void sw_timer_set(sw_timer_t *timer, int64_t time);

static inline void sw_timer_cancel(sw_timer_t *timer)
{
    timer->at = SW_NEVER;
}

/* Fire those that are set for `due` or earlier. */
void sw_timers_run(int64_t due, int64_t now);
/* Have the progress thread woken for the next one. sw_engine_leave() does this. */
void sw_timers_arm(void);
