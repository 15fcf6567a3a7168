/* A link over two TCP connections, one for each direction.
 *
 * Closing a socket that holds unread bytes resets it, and discards what it had yet to send. A
 * socket that is only written has none, so a frame that the kernel has taken arrives even if its
 * writer is killed. A socket that is only read is always idle, so keep-alive probes test the peer's
 * host however much we have queued for it. */
#pragma once

#include "link/network.h"

typedef struct sw_link sw_link_t;

typedef enum sw_tcp_stage {
    SW_TCP_IDLE,
    SW_TCP_AWAITING_CHALLENGE,
    SW_TCP_AWAITING_WELCOME,
    SW_TCP_OPEN,
    SW_TCP_SHUT, /* the peer reads no more, but may have frames on their way to us */
} sw_tcp_stage_t;

typedef struct sw_tcp {
    sw_network_t *network;
    sw_inet_t inet; /* none, and no key either, until a group with the peer is joined */
    int error;      /* the errno that ended the link, or 0 */

    int out_socket;
    sw_tcp_stage_t stage;
    int64_t dialled_at, failing_since, redial_at;
    sw_greeting_t heard; /* so far, of the challenge or the welcome */
    size_t heard_size;
    sw_proof_t expected_welcome;
    bool writable;
    /* What is unwritten of the last frame: bytes of ours, and then borrowed ones. */
    char *spill;
    size_t spill_size, spill_done;
    const char *borrowed;
    size_t borrowed_size;

    int in_socket;
    bool readable;
    char *buffer;
    size_t begin, end; /* its unread bytes */
} sw_tcp_t;

enum { SW_TCP_FDS = 2 }; /* that a link holds */

extern const struct sw_link_ops sw_tcp_ops;

/* Release with its close operation. */
void sw_tcp_init(sw_link_t *link, sw_network_t *network, uint64_t peer_id);
/* As an sw_network_admit_fn. */
bool sw_tcp_admit(sw_link_t *link, int socket);
/* True if the link should be dialled again. */
bool sw_tcp_on_event(sw_link_t *link, bool outbound);
/* For sw_link_pause(). */
void sw_tcp_pause(sw_link_t *link, bool paused);

/* Write more of the last frame. Returns how many bytes went. */
size_t sw_tcp_flush(sw_link_t *link);
/* Copy what is unwritten of the borrowed payload, so that its owner may have it back. */
void sw_tcp_give_back(sw_link_t *link);
/* The bytes that the peer's kernel may yet acknowledge, or -1 where ours will not say, as gVisor's.
 */
int sw_tcp_unacknowledged(const sw_link_t *link);

/* Take up to `size` of the bytes that follow a bulk frame, and return how many there were. With
 * NULL they are discarded. */
size_t sw_tcp_read_bulk(sw_link_t *link, void *to, size_t size);
bool sw_tcp_has_bulk(const sw_link_t *link);
