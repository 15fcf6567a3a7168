/* Dials the sockets of the proxy's carrier. They go to the listener that links do, and through the
 * same handshake. */
#pragma once

#include "link/tcp/dial.h"

/* The transport's `dial_for_proxy`. */
sw_status_t sw_tcp_dial_for_proxy(sw_link_t *link);
/* Something may have happened on one of them. */
void sw_tcp_advance_proxy_dials(void);
void sw_tcp_close_proxy_dials(void);
