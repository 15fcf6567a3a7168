/* Work that only a thread of the application may do, and that it does while it waits anyway. */
#pragma once

#include "engine/request.h"

/* One such wait. */
typedef struct sw_caller {
    sw_request_t *request;
    int64_t deadline;
    bool repeats; /* it will wait again after the deadline */
    bool has_its_result;
    bool enrolled; /* the errand's; set it to get `leave` */
} sw_caller_t;

typedef struct sw_errand {
    /* At each look of the wait. True keeps the caller from leaving with its result. */
    bool (*run)(sw_caller_t *caller);
    void (*leave)(sw_caller_t *caller);
} sw_errand_t;

/* NULL until a path has one. */
extern const sw_errand_t *sw_errand;

/* As sw_progress_unless(), until the caller's deadline. */
sw_status_t sw_errand_wait(sw_caller_t *caller, sw_condition_fn should_stop, void *subject,
                           sw_condition_fn done, void *argument);
