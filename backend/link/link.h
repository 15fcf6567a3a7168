/* Ordered frames between two processes on one host. Not thread-safe; the engine's lock covers it.
 *
 * Each side dials the other and hands over a ring of its own to write in. So a first frame needs
 * no answer, two ranks may dial each other at once, and what was written outlives its writer. */
#pragma once

#include "base/list.h"
#include "link/endpoint.h"
#include "link/ring.h"

typedef struct sw_link {
    sw_endpoint_t *endpoint;
    sw_address_t address; /* the peer's */
    sw_ring_writer_t out; /* no ring until we have dialled */
    sw_ring_reader_t in;  /* no ring, and no doorbell, until the peer has */
    sw_doorbell_t *doorbell;
    uint32_t woken_in_state; /* one wake-up per state of the doorbell is enough */
    int out_socket, in_socket, pidfd;
    pid_t pid; /* 0 if we cannot read the peer's memory */
    /* Why no more frames will come after those in the ring, to follow the peer's name. Static. */
    const char *end;
    sw_list_t parcels; /* descriptors that have arrived ahead of their frame */
} sw_link_t;

/* Release with sw_link_close(), which may be repeated. */
void sw_link_init(sw_link_t *link, sw_endpoint_t *endpoint, const sw_address_t *address);
void sw_link_close(sw_link_t *link);

/* Make the link writable, unless it is or has ended. SW_PENDING and errors mean: try again later.
 * A peer that is gone ends the link. */
sw_status_t sw_link_dial(sw_link_t *link);
/* Take the peer's side of the link, as given to an sw_admit_fn. */
void sw_link_admit(sw_link_t *link, int socket, const int fds[SW_PACKET_FDS]);
/* Handle an epoll event of this link. */
void sw_link_service(sw_link_t *link);
/* End a link that nobody has dialled if its peer is gone. Keeps nothing open. */
void sw_link_probe(sw_link_t *link);
/* The first cause stands. */
void sw_link_end(sw_link_t *link, const char *cause);
/* End it because we lack the resources to go on without losing a frame. */
void sw_link_cut_off(sw_link_t *link);

/* Room for a frame, or NULL if the link is full, not dialled or ended. Commit it next. */
void *sw_link_reserve(sw_link_t *link, size_t size);
/* An urgent frame wakes the peer even when it expects nothing. */
void sw_link_commit(sw_link_t *link, size_t size, bool urgent);
/* Whether another sw_link_reserve() is worth trying after one that failed. */
bool sw_link_may_have_room(const sw_link_t *link);

/* Whether the peer has a thread inside the library, with time to copy. Only a hint. */
bool sw_link_peer_is_waiting(const sw_link_t *link);

bool sw_link_has_frame(const sw_link_t *link, bool urgent_only);
/* The next frame, valid until sw_link_release(), or NULL. */
const void *sw_link_peek(sw_link_t *link, size_t *size_out);
void sw_link_release(sw_link_t *link, size_t size);

/* Pass copies of descriptors, ahead of a frame that says what they are. SW_PENDING: try later. */
sw_status_t sw_link_send_fds(sw_link_t *link, const int fds[SW_PACKET_FDS]);
/* The oldest ones not yet taken; -1 where none came. Release with sw_socket_close_fds(). This may
 * swallow a wake-up that was meant for the progress thread. */
void sw_link_take_fds(sw_link_t *link, int fds_out[SW_PACKET_FDS]);

/* Memory of the peer's that is ours to read for as long as its guard word keeps its value. */
typedef struct sw_loan {
    uint64_t address;
    uint64_t guard_address;
} sw_loan_t;

/* Copy straight from the peer's memory. False if the kernel forbids it or the loan has ended, and
 * `to` may then hold anything. */
bool sw_link_read(sw_link_t *link, const sw_loan_t *loan, uint64_t guard, size_t offset, void *to,
                  size_t size);
