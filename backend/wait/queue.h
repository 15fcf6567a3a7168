/* Wait queues. Each operation takes constant time per request. */
#pragma once

#include "engine/engine.h"

struct sw_queue {
    unsigned generation;
    sw_list_t pending, completed;
    int event_fd; /* made on demand: keeping it up to date costs system calls */
};

/* Needs no lock. Release with sw_queue_delete(). NULL without memory. */
sw_queue_t *sw_queue_new(void);
void sw_queue_delete(sw_queue_t *queue);

sw_status_t sw_queue_insert(sw_queue_t *queue, sw_request_t *request, void *context);

/* The caller receives the queue's reference. */
sw_status_t sw_queue_take_any(sw_queue_t *queue, int64_t timeout_ms, sw_request_t **request_out);
sw_status_t sw_queue_take_all(sw_queue_t *queue, int64_t timeout_ms);
sw_status_t sw_queue_open_fd(sw_queue_t *queue);
