/* Non-blocking Unix sockets that carry packets and descriptors. Their names are abstract, so they
 * leave no file. Functions return -1 and set errno on failure. Release every descriptor that they
 * give with sw_fd_close(). */
#pragma once

#include "stagewire.h"

#include <stdint.h>
#include <sys/types.h>

enum { SW_PACKET_FDS = 2 };

int sw_socket_listen(uint64_t endpoint_id);
/* Fails with ECONNREFUSED if the endpoint is gone, and with EAGAIN if its backlog is full. */
int sw_socket_connect(uint64_t endpoint_id);
int sw_socket_accept(int listener);
/* After an accept has failed, on any kind of socket: an error if a connection is left waiting. */
sw_status_t sw_socket_check_accept(int listener);

/* The process at the other end: 0 if it is in another PID namespace, -1 if another user's. */
pid_t sw_socket_peer(int socket);

/* Entries of `fds` that are -1 come last and are not sent. `fds` may be NULL. */
ssize_t sw_socket_send(int socket, const void *packet, size_t size, const int fds[SW_PACKET_FDS]);
/* Returns 0 once the peer has closed. Entries of `fds_out` that did not arrive are -1. Fails with
 * EMFILE, and leaves the packet for a later call, if there is no room for its descriptors. */
ssize_t sw_socket_receive(int socket, void *packet, size_t capacity, int fds_out[SW_PACKET_FDS]);
void sw_socket_close_fds(int fds[SW_PACKET_FDS]);
