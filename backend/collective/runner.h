/* Takes the first collective of a queue through its rounds. */
#pragma once

#include "collective/scheduler.h"

/* Takes ownership of the schedule. The collective starts when one of the functions below runs. */
void sw_runner_enqueue(sw_scheduler_t *scheduler, sw_schedule_t *schedule);
/* Run rounds until one has to wait, or a progress step's share of work is done. */
void sw_runner_advance(sw_scheduler_t *scheduler);
/* Have the next progress step call sw_runner_advance(). */
void sw_runner_advance_soon(sw_scheduler_t *scheduler);

/* Needs the lock only if it holds an event. */
void sw_schedule_free(sw_schedule_t *schedule);

/* The request's operations. sw_runner_dequeue() cancels the collective's transfers and frees its
 * schedule, but does not complete the request. */
void sw_runner_dequeue(sw_request_t *request);
void sw_runner_make_urgent(sw_request_t *request);
void sw_runner_begin_wait(sw_request_t *request);
void sw_runner_on_part_complete(sw_request_t *part);
