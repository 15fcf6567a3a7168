/* This process as its peers see it: an address, a doorbell, and a listener that admits only those
 * who know its key. Not thread-safe; the engine's lock covers it. */
#pragma once

#include "link/address.h"
#include "link/doorbell.h"
#include "link/host.h"
#include "link/socket.h"
#include "stagewire.h"

/* The first packet on a connection. The sender's ring and doorbell come with it. */
typedef struct sw_hello {
    uint64_t key[2]; /* the receiver's */
    sw_address_t sender;
} sw_hello_t;

/* Takes over `socket`; only borrows `fds`. */
typedef void (*sw_admit_fn)(const sw_address_t *sender, int socket, const int fds[SW_PACKET_FDS]);

/* `stagewire status` says this instead, and needs no key. */
#define SW_STATUS_QUERY "status"
/* Borrows `socket`, whose other end runs as our user. */
typedef void (*sw_inspect_fn)(int socket);

/* A member says hello microseconds after it connects. Past this many the oldest is dropped. */
enum { SW_MAX_VISITORS = 128 };

typedef struct sw_endpoint {
    sw_address_t address;
    sw_doorbell_t *doorbell;
    int doorbell_fd;
    int listener;
    int epoll; /* an event's data is the endpoint itself, a link, or what the owner registered */
    sw_admit_fn admit;
    sw_inspect_fn inspect;
    int visitors[SW_MAX_VISITORS]; /* connections that have not said hello, oldest first */
    int visitor_count;
} sw_endpoint_t;

/* Release with sw_endpoint_close(). */
sw_status_t sw_endpoint_open(sw_endpoint_t *endpoint, sw_admit_fn admit, sw_inspect_fn inspect);
void sw_endpoint_close(sw_endpoint_t *endpoint);

/* Report `fd` through the epoll set, edge-triggered, until sw_endpoint_unwatch() closes it. */
sw_status_t sw_endpoint_watch(sw_endpoint_t *endpoint, int fd, void *owner);
void sw_endpoint_unwatch(sw_endpoint_t *endpoint, int *fd);

/* Accept what is waiting and admit whoever has said hello. After a failure, such as running out of
 * descriptors, nobody has been turned away: call it again later. */
sw_status_t sw_endpoint_accept(sw_endpoint_t *endpoint);
