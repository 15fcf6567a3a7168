/* This process's TCP side: its listeners, the connections that have yet to prove themselves, and an
 * epoll set of all TCP sockets. It is opened only for a group that needs it. Not thread-safe; the
 * engine's lock covers it. */
#pragma once

#include "link/handshake.h"

/* How far away a listener can be reached from. */
typedef enum sw_reach { SW_REACH_NONE, SW_REACH_LOOPBACK, SW_REACH_NETWORK } sw_reach_t;

typedef struct sw_stranger {
    int socket;
    int64_t came_at;
    sw_greeting_t challenge;
    sw_response_t response;
    size_t response_size;
} sw_stranger_t;

enum { SW_MAX_STRANGERS = 64 };

/* Takes over `socket`, whose other end has proved itself, unless it returns false. */
typedef bool (*sw_network_admit_fn)(uint64_t sender_id, int socket);

typedef struct sw_network {
    const sw_address_t *self;
    int outer_epoll; /* reports `epoll`, with the network as its data, while `armed` */
    int64_t host_timeout;
    sw_network_admit_fn admit;

    int epoll; /* -1 until the first listener opens */
    bool armed;
    int listeners[SW_REACH_NETWORK + 1];
    sw_reach_t reach;
    sw_inet_t inet;                            /* of the listener with that reach */
    sw_stranger_t strangers[SW_MAX_STRANGERS]; /* oldest first */
    int stranger_count;
    sw_status_t accepting; /* how the last sw_network_accept() went */
} sw_network_t;

/* Opens nothing yet. Release with sw_network_close(). */
void sw_network_init(sw_network_t *network, const sw_address_t *self, int outer_epoll,
                     int64_t host_timeout, sw_network_admit_fn admit);
void sw_network_close(sw_network_t *network);

/* Listen on a free port of `inet`, unless a listener reaches that far already. */
sw_status_t sw_network_listen(sw_network_t *network, sw_reach_t reach, const sw_inet_t *inet);

/* Handle whatever the sockets report. True if there is something to accept or to dial again. */
bool sw_network_poll(sw_network_t *network);
/* Challenge new connections, admit those that have answered and drop those that never do. Returns
 * when to call it again, or SW_NEVER. A failure is left in `accepting` and this thread's error. */
int64_t sw_network_accept(sw_network_t *network);

/* Whether traffic wakes the thread that waits on the outer set. It should not while a caller polls.
 */
void sw_network_arm(sw_network_t *network, bool armed);

/* For links. An event's data is the link, plus 1 for its outbound socket. Also starts the
 * keep-alive probes by which the kernel notices a vanished host. */
sw_status_t sw_network_watch(sw_network_t *network, int socket, uint32_t events, void *owner);
void sw_network_unwatch(sw_network_t *network, int *socket);
