/* A link between two processes on one host. Each hands the other a ring of its own to read, so a
 * first frame needs no answer. */
#pragma once

#include "base/list.h"
#include "link/endpoint.h"
#include "link/ring.h"

typedef struct sw_link sw_link_t;

typedef struct sw_shm {
    sw_endpoint_t *endpoint;
    sw_ring_writer_t out; /* no ring until we have dialled */
    sw_ring_reader_t in;  /* no ring, and no doorbell, until the peer has */
    sw_doorbell_t *doorbell;
    uint32_t woken_in_state; /* one wake-up per state of the doorbell is enough */
    int out_socket, in_socket, pidfd;
    pid_t pid;          /* 0 if it is not known */
    bool reads_refused; /* the kernel does not let us read the peer's memory */
    sw_list_t parcels;  /* descriptors that have arrived ahead of their frame */
} sw_shm_t;

enum { SW_SHM_FDS = 3 }; /* that a link holds */

extern const struct sw_link_ops sw_shm_ops;

/* Release with its close operation. */
void sw_shm_init(sw_link_t *link, sw_endpoint_t *endpoint, const sw_address_t *address);
/* Take the peer's side of the link, as given to an sw_admit_fn. */
void sw_shm_admit(sw_link_t *link, int socket, const int fds[SW_PACKET_FDS]);
/* End a link that we have not dialled if its peer is gone. Keeps nothing open. */
void sw_shm_probe(sw_link_t *link);
/* Handle an epoll event of this link. */
void sw_shm_on_event(sw_link_t *link);

/* For writing a frame in place: room for it or NULL, then sw_ring_commit(), then the wake-up. */
void *sw_shm_reserve(sw_link_t *link, size_t size);
void sw_shm_notify(sw_link_t *link, bool urgent);

/* Whether the peer has a thread inside the library, with time to copy. Only a hint. A caller that
 * has just posted gets a moment to start its wait. */
bool sw_shm_peer_is_waiting(const sw_link_t *link);
/* By a signal or a debugger. */
bool sw_shm_peer_is_stopped(const sw_link_t *link);

/* Pass copies of descriptors, ahead of a frame that says what they are. SW_PENDING: try later. */
sw_status_t sw_shm_send_fds(sw_link_t *link, const int fds[SW_PACKET_FDS]);
/* Read those that have come. It fails, and loses nothing, if there is no room for the next. This
 * may swallow a wake-up that was meant for the progress thread. */
sw_status_t sw_shm_fetch_fds(sw_link_t *link);
/* The oldest ones fetched and not yet taken; -1 where none came. Release with
 * sw_socket_close_fds(). */
void sw_shm_take_fds(sw_link_t *link, int fds_out[SW_PACKET_FDS]);

/* Memory of the peer's that is ours to read for as long as its guard word keeps its value. */
typedef struct sw_loan {
    uint64_t address;
    uint64_t guard_address;
} sw_loan_t;

/* Whether sw_shm_read() is worth trying. Takes any link. */
bool sw_shm_may_read(const sw_link_t *link);
/* The same, after asking the kernel. */
bool sw_shm_try_reading(sw_link_t *link);
/* Copy straight from the peer's memory. False if the kernel forbids it or the loan has ended, and
 * `to` may then hold anything. */
bool sw_shm_read(sw_link_t *link, const sw_loan_t *loan, uint64_t guard, size_t offset, void *to,
                 size_t size);
