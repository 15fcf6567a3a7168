/* Pairs receives with messages, in order, in constant time. */
#pragma once

#include "engine/frames.h"

/* Take the oldest posted receive that wants this message, or the oldest message that this receive
 * wants. NULL if there is none. */
sw_request_t *sw_match_take_receive(const sw_message_header_t *header);
sw_message_t *sw_match_take_message(const sw_request_t *request);

/* The oldest CPU message from any source that waits there, or NULL. It stays. */
const sw_message_t *sw_match_oldest_message(sw_group_t *group, sw_channel_t channel, int64_t tag);

/* Whether the next message under this receive's own source and tag is sure to be its. */
bool sw_match_is_next(const sw_request_t *receive);

/* Whether a message that was given back waits on the route of this receive, which has taken a later
 * one. The receive may have ended. */
bool sw_match_has_overtaken(sw_group_t *group, const sw_request_t *receive);

/* Leave one to be found. False without memory. Release with the remove function, which is harmless
 * if it has been taken or was never added. */
bool sw_match_add_receive(sw_request_t *request);
void sw_match_remove_receive(sw_request_t *request);
bool sw_match_add_message(sw_message_t *message);
/* Put back a message that had been taken, before the later ones from its source. */
bool sw_match_restore_message(sw_message_t *message);
void sw_match_remove_message(sw_message_t *message);
