/* The descriptors that the library waits on. Not thread-safe; the engine's lock covers it. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <sys/epoll.h>

/* Part of its owner's struct, which must last until the poller is closed. */
typedef struct sw_watch {
    /* True if there is now a connection to accept, or a link to dial again. */
    bool (*ready)(struct sw_watch *watch);
} sw_watch_t;

/* Two epoll sets. */
typedef struct sw_poller {
    int events; /* rare ones, which only the progress thread handles */
    /* Sockets that carry frames. Whoever makes progress polls them, and while `armed` they also
     * wake the progress thread. -1 until a transport opens it, so that other jobs pay no system
     * call. */
    int traffic;
    bool armed;
} sw_poller_t;

enum { SW_MAX_EVENTS = 64 };

/* Release with sw_poller_close(), also after a failure. */
sw_status_t sw_poller_open(sw_poller_t *poller);
/* Does nothing if that set is open. */
sw_status_t sw_poller_open_traffic(sw_poller_t *poller);
void sw_poller_close(sw_poller_t *poller);

/* `set` is one of the two. With no `watch` an event only wakes the thread. Release with
 * sw_poller_remove(), which closes the descriptor and sets it to -1. */
sw_status_t sw_poller_add(int set, int fd, uint32_t events, sw_watch_t *watch);
/* As sw_poller_add(), for a listener or a connection that is not yet admitted. An event on it has
 * the transport's `accept` called. */
sw_status_t sw_poller_add_pending(int set, int fd);
void sw_poller_remove(int set, int *fd);

/* Run the watches of these events, or of the ready traffic sockets. True if any returned true. */
bool sw_poller_handle(const struct epoll_event *events, int count);
bool sw_poller_poll_traffic(const sw_poller_t *poller);
void sw_poller_arm(sw_poller_t *poller, bool armed);
