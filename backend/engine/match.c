#include "engine/match.h"

#include "engine/group.h"
#include "engine/message.h"

#include <stdlib.h>

/* What waits under one (source, channel, tag, memory). A message is also in the any-source lane of
 * its tag. A lane exists only while it holds something, since some programs never reuse a tag. The
 * last one to empty stays, because most use it again at once. */
typedef struct sw_lane {
    sw_entry_t entry;
    sw_list_t receives, messages;
} lane_t;

typedef struct lane_key {
    uint64_t tag, rest;
} lane_key_t;

static lane_key_t make_key(int source, sw_channel_t channel, int64_t tag, sw_memory_t memory)
{
    return (lane_key_t){(uint64_t)tag, (uint64_t)(uint32_t)source << 8 | channel << 1 | memory};
}

static lane_key_t receive_key(const sw_request_t *request)
{
    return make_key(request->rank, request->channel, request->tag, request->memory);
}

static lane_key_t message_key(const sw_heading_t *heading, int source)
{
    return make_key(source, heading->channel, heading->tag, heading->memory);
}

static lane_t *find_lane(sw_group_t *group, lane_key_t key)
{
    lane_t *kept = group->kept_lane;
    if (kept && kept->entry.key[0] == key.tag && kept->entry.key[1] == key.rest)
        return kept;
    sw_entry_t *entry = sw_table_find(&group->lanes, key.tag, key.rest);
    return entry ? SW_CONTAINER(entry, lane_t, entry) : NULL;
}

static bool is_empty(const lane_t *lane)
{
    return sw_list_empty(&lane->receives) && sw_list_empty(&lane->messages);
}

static void keep_lane(sw_group_t *group, lane_t *lane)
{
    lane_t *last = group->kept_lane;
    group->kept_lane = lane;
    if (last && last != lane && is_empty(last)) {
        sw_table_remove(&group->lanes, &last->entry);
        free(last);
    }
}

void sw_match_close(sw_group_t *group)
{
    keep_lane(group, NULL);
    sw_table_clear(&group->lanes);
}

static lane_t *get_lane(sw_group_t *group, lane_key_t key)
{
    lane_t *lane = find_lane(group, key);
    if (!lane && (lane = malloc(sizeof *lane))) {
        sw_list_init(&lane->receives);
        sw_list_init(&lane->messages);
        sw_table_insert(&group->lanes, &lane->entry, key.tag, key.rest);
    }
    return lane;
}

static void leave_lane(sw_group_t *group, sw_lane_node_t *place)
{
    lane_t *lane = place->lane;
    if (!lane)
        return;
    place->lane = NULL;
    sw_list_remove(&place->node);
    if (is_empty(lane))
        keep_lane(group, lane);
}

bool sw_match_add_receive(sw_request_t *request)
{
    sw_lane_node_t *place = &request->receive.in_lane;
    place->lane = get_lane(request->group, receive_key(request));
    if (!place->lane)
        return false;
    request->receive.order = request->group->receives_posted++;
    request->group->receives_from_any |= request->rank == SW_ANY_SOURCE;
    sw_list_append(&place->lane->receives, &place->node);
    return true;
}

void sw_match_remove_receive(sw_request_t *request)
{
    leave_lane(request->group, &request->receive.in_lane);
}

static bool add_message_under(sw_message_t *message, int source, sw_lane_node_t *place)
{
    const sw_heading_t *heading = &message->heading;
    place->lane = get_lane(heading->group, message_key(heading, source));
    if (place->lane)
        sw_list_append(&place->lane->messages, &place->node);
    return place->lane;
}

bool sw_match_add_message(sw_message_t *message)
{
    return add_message_under(message, message->heading.source, &message->in_lane) &&
           add_message_under(message, SW_ANY_SOURCE, &message->in_any_lane);
}

bool sw_match_restore_message(sw_message_t *message)
{
    if (!sw_match_add_message(message))
        return false;
    sw_list_remove(&message->in_lane.node);
    sw_list_remove(&message->in_any_lane.node);
    sw_list_t *place = &message->in_lane.lane->messages;
    sw_list_t *any_place = &message->in_any_lane.lane->messages;
    SW_LIST_EACH (node, &message->in_lane.lane->messages) {
        sw_message_t *other = SW_CONTAINER(node, sw_message_t, in_lane.node);
        if (other->heading.number > message->heading.number)
            break;
        place = node;
        any_place = &other->in_any_lane.node;
    }
    sw_list_insert_after(place, &message->in_lane.node);
    sw_list_insert_after(any_place, &message->in_any_lane.node);
    return true;
}

void sw_match_remove_message(sw_message_t *message)
{
    leave_lane(message->heading.group, &message->in_lane);
    leave_lane(message->heading.group, &message->in_any_lane);
}

static sw_request_t *first_receive(const sw_heading_t *heading, int source)
{
    lane_t *lane = find_lane(heading->group, message_key(heading, source));
    if (!lane || sw_list_empty(&lane->receives))
        return NULL;
    return SW_CONTAINER(lane->receives.next, sw_request_t, receive.in_lane.node);
}

sw_request_t *sw_match_take_receive(const sw_heading_t *heading)
{
    sw_request_t *named = first_receive(heading, heading->source);
    sw_request_t *any =
        heading->group->receives_from_any ? first_receive(heading, SW_ANY_SOURCE) : NULL;
    sw_request_t *request =
        !any || (named && named->receive.order < any->receive.order) ? named : any;
    if (request)
        sw_match_remove_receive(request);
    return request;
}

bool sw_match_is_next(const sw_request_t *receive)
{
    const sw_lane_node_t *place = &receive->receive.in_lane;
    return place->lane && place->lane->receives.next == &place->node &&
           !receive->group->receives_from_any;
}

sw_message_t *sw_match_take_message(const sw_request_t *request)
{
    lane_t *lane = find_lane(request->group, receive_key(request));
    if (!lane || sw_list_empty(&lane->messages))
        return NULL;
    sw_message_t *message = request->rank == SW_ANY_SOURCE
                                ? SW_CONTAINER(lane->messages.next, sw_message_t, in_any_lane.node)
                                : SW_CONTAINER(lane->messages.next, sw_message_t, in_lane.node);
    sw_match_remove_message(message);
    return message;
}
