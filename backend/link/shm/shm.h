/* The transport between processes on one host. Each hands the other a ring of its own to read, so a
 * first frame needs no answer. Outside this folder only transfer/fast.c looks inside it. */
#pragma once

#include "base/list.h"
#include "link/endpoint.h"
#include "link/shm/ring.h"

typedef struct sw_shm {
    sw_link_t link;
    sw_ring_writer_t out; /* no ring until we have dialled */
    sw_ring_reader_t in;  /* no ring, and no doorbell, until the peer has dialled */
    sw_doorbell_t *doorbell;
    uint32_t woken_in_state; /* one wake-up per state of the doorbell is enough */
    int out_socket;
    sw_watch_t watch;
    pid_t pid;            /* 0 if it is not known */
    bool reads_refused;   /* the kernel does not let us read the peer's memory */
    sw_list_t passed_fds; /* descriptors that have arrived ahead of their frame */
} sw_shm_t;

extern const sw_transport_t sw_shm_transport;

static inline sw_shm_t *sw_shm(const sw_link_t *link)
{
    return (sw_shm_t *)link;
}

/* For a process that knows our key. Takes over `socket`, and only borrows its ring and doorbell in
 * `fds`. */
void sw_shm_admit(const sw_endpoint_t *endpoint, const sw_address_t *sender, int socket,
                  const int fds[SW_PACKET_FDS]);

/* For writing a frame in place: room for it or NULL, then sw_ring_commit(), then the wake-up. */
void *sw_shm_reserve(sw_link_t *link, size_t size);
void sw_shm_notify(sw_link_t *link, bool urgent);
/* The transport's `release`. */
void sw_shm_release(sw_link_t *link, size_t size);
