#include "wait/outside_wait.h"

#include "engine/waits.h"
#include "hang/watchdog.h"
#include "transfer/send.h"

#define LOOK_PERIOD (100 * SW_MS)

static void on_timer(int64_t now);
static SW_STATE sw_timer_t timer = SW_TIMER(on_timer);

void sw_outside_wait_begin(sw_request_t *request)
{
    if (request->outside_waiters++ == 0 && !sw_request_has_ended(request))
        request->outside_since = sw_now();
    sw_wait_begin(request);
    if (sw_request_has_ended(request))
        return;
    sw_request_hurry(request);
    sw_request_observe(request);
    sw_timer_set(&timer, sw_now() + LOOK_PERIOD);
}

/* What the program does once the request has completed is no longer waiting. */
static void on_completion(sw_request_t *request)
{
    if (!request->outside_since)
        return;
    sw_progress_note_wait(sw_now());
    if (sw_tracing())
        sw_trace_wait(request, request->outside_since);
    request->outside_since = 0;
}

void sw_outside_wait_end(sw_request_t *request)
{
    if (--request->outside_waiters == 0)
        on_completion(request);
    sw_wait_end(request);
}

static void on_timer(int64_t now)
{
    SW_FOR_EACH (sw_request_t, request, in_waits, &sw_engine.waits) {
        if (request->outside_waiters) {
            sw_timer_set(&timer, now + LOOK_PERIOD);
            sw_watchdog_look(now);
            return;
        }
    }
}

const sw_module_t sw_outside_wait_module = {.request_completed = on_completion};
