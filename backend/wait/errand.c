#include "wait/errand.h"

SW_STATE const sw_errand_t *sw_errand;

typedef struct wait {
    sw_caller_t *caller;
    sw_condition_fn done;
    void *argument;
} wait_t;

static bool may_leave(void *argument)
{
    const wait_t *wait = argument;
    sw_caller_t *caller = wait->caller;
    caller->has_its_result = wait->done(wait->argument);
    bool needed = sw_errand && sw_errand->run(caller);
    return caller->has_its_result && !needed;
}

sw_status_t sw_errand_wait(sw_caller_t *caller, sw_condition_fn should_stop, void *subject,
                           sw_condition_fn done, void *argument)
{
    sw_status_t status = sw_progress_unless(should_stop, subject, may_leave,
                                            &(wait_t){caller, done, argument}, caller->deadline);
    if (caller->enrolled)
        sw_errand->leave(caller);
    return status == SW_ERR_TIMEOUT && caller->has_its_result ? SW_OK : status;
}
