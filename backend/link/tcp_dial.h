/* The outbound socket of a TCP link, from its connect() to its end. */
#pragma once

#include "link/link.h"

sw_status_t sw_tcp_dial(sw_link_t *link);
/* Something has happened on the socket. */
void sw_tcp_dial_advance(sw_link_t *link);
/* Ends the link or only its outbound half, after `error` on that socket; 0 for an orderly close. */
void sw_tcp_fail_outbound(sw_link_t *link, int error);
/* Ends the link, with the cause that `error` points to. */
void sw_tcp_end(sw_link_t *link, int error);
/* The kernel sends no keep-alive probes while data is unanswered: our welcome on the inbound
 * socket, or frames on the outbound one before the peer has dialled us. */
void sw_tcp_limit_unanswered_data(const sw_link_t *link);
