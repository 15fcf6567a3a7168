/* A collective runs as a series of rounds. A round does some arithmetic and posts some transfers,
 * and the next one starts when those have completed.
 *
 * The transfers are ordinary requests on a channel of their own. Their tag is just the queue's
 * index: a queue runs one collective at a time, and both ends post its messages in one order. */
#pragma once

#include "collective/call.h"
#include "engine/request.h"

typedef struct sw_run sw_run_t;

typedef struct sw_algorithm {
    /* Runs round 0, 1 and so on. Returns false from the last. */
    bool (*play)(sw_run_t *run, size_t round);
    size_t scratch_size;
} sw_algorithm_t;

/* The collective that a queue is running. */
struct sw_run {
    sw_request_t *request;
    const sw_call_t *call;
    char *scratch;
    /* What an algorithm keeps from one round to the next. */
    const char *partial;
    uint64_t word, their_word;

    size_t work; /* bytes posted or copied so far */
    struct {
        char *to;
        const char *from;
        size_t left;
    } copy;

    sw_status_t failure; /* after the first, nothing more is posted */
    char *cause;
};

void sw_round_send(sw_run_t *run, int rank, sw_span_t span);
void sw_round_receive(sw_run_t *run, int rank, sw_span_t span);
/* One local copy of any size may be part of a round. It is made in slices, beside the transfers. */
void sw_round_copy(sw_run_t *run, char *to, sw_span_t from);
void sw_round_copy_slice(sw_run_t *run);

/* Keep this thread's error as the cause, unless the run has failed already. */
void sw_round_fail(sw_run_t *run, sw_status_t status);
