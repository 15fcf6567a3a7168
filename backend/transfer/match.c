#include "transfer/match.h"

#include "engine/group.h"
#include "transfer/message.h"

#include <stdlib.h>

/* The posted receives and unexpected messages under one (source, channel, tag, memory). A message
 * is also in the any-source queue of its tag. A queue exists only while it holds something, since
 * some programs never reuse a tag. The last one to empty stays, because most use it again at once.
 */
typedef struct sw_match_queue {
    sw_entry_t entry;
    sw_list_t receives, messages;
} queue_t;

typedef struct queue_key {
    uint64_t tag, rest;
} queue_key_t;

static queue_key_t make_key(int source, sw_channel_t channel, int64_t tag, sw_memory_t memory)
{
    return (queue_key_t){(uint64_t)tag, (uint64_t)(uint32_t)source << 8 | channel << 1 | memory};
}

static queue_key_t receive_key(const sw_request_t *request)
{
    return make_key(request->rank, request->channel, request->tag, request->memory);
}

static queue_key_t message_key(const sw_message_header_t *header, int source)
{
    return make_key(source, header->channel, header->tag, header->memory);
}

static queue_t *find_queue(sw_group_t *group, queue_key_t key)
{
    queue_t *kept = group->matching.kept;
    if (kept && kept->entry.key[0] == key.tag && kept->entry.key[1] == key.rest)
        return kept;
    return SW_TABLE_FIND(&group->matching.queues, key.tag, key.rest, queue_t, entry);
}

static bool is_empty(const queue_t *queue)
{
    return sw_list_empty(&queue->receives) && sw_list_empty(&queue->messages);
}

static void keep_queue(sw_group_t *group, queue_t *queue)
{
    queue_t *last = group->matching.kept;
    group->matching.kept = queue;
    if (last && last != queue && is_empty(last)) {
        sw_table_remove(&group->matching.queues, &last->entry);
        free(last);
    }
}

static void on_group_closed(sw_group_t *group)
{
    keep_queue(group, NULL);
    sw_table_clear(&group->matching.queues);
}

static queue_t *get_queue(sw_group_t *group, queue_key_t key)
{
    queue_t *queue = find_queue(group, key);
    if (!queue && (queue = malloc(sizeof *queue))) {
        sw_list_init(&queue->receives);
        sw_list_init(&queue->messages);
        sw_table_insert(&group->matching.queues, &queue->entry, key.tag, key.rest);
    }
    return queue;
}

static void leave_queue(sw_group_t *group, sw_match_node_t *place)
{
    queue_t *queue = place->queue;
    if (!queue)
        return;
    place->queue = NULL;
    sw_list_remove(&place->node);
    if (is_empty(queue))
        keep_queue(group, queue);
}

bool sw_match_add_receive(sw_request_t *request)
{
    sw_match_node_t *place = &request->receive.in_queue;
    place->queue = get_queue(request->group, receive_key(request));
    if (!place->queue)
        return false;
    request->receive.order = request->group->matching.receives_posted++;
    request->group->matching.from_any |= request->rank == SW_ANY_SOURCE;
    sw_list_append(&place->queue->receives, &place->node);
    return true;
}

void sw_match_remove_receive(sw_request_t *request)
{
    leave_queue(request->group, &request->receive.in_queue);
}

static bool add_message_under(sw_message_t *message, int source, sw_match_node_t *place)
{
    const sw_message_header_t *header = &message->header;
    place->queue = get_queue(header->group, message_key(header, source));
    if (place->queue)
        sw_list_append(&place->queue->messages, &place->node);
    return place->queue;
}

bool sw_match_add_message(sw_message_t *message)
{
    return add_message_under(message, message->header.source, &message->in_queue) &&
           add_message_under(message, SW_ANY_SOURCE, &message->in_any_queue);
}

bool sw_match_restore_message(sw_message_t *message)
{
    if (!sw_match_add_message(message))
        return false;
    sw_list_remove(&message->in_queue.node);
    sw_list_remove(&message->in_any_queue.node);
    sw_list_t *place = &message->in_queue.queue->messages;
    sw_list_t *any_place = &message->in_any_queue.queue->messages;
    SW_FOR_EACH (sw_message_t, other, in_queue.node, &message->in_queue.queue->messages) {
        if (other->header.number > message->header.number)
            break;
        place = &other->in_queue.node;
        any_place = &other->in_any_queue.node;
    }
    sw_list_insert_after(place, &message->in_queue.node);
    sw_list_insert_after(any_place, &message->in_any_queue.node);
    return true;
}

void sw_match_remove_message(sw_message_t *message)
{
    leave_queue(message->header.group, &message->in_queue);
    leave_queue(message->header.group, &message->in_any_queue);
}

static sw_request_t *first_receive(const sw_message_header_t *header, int source)
{
    queue_t *queue = find_queue(header->group, message_key(header, source));
    return queue ? SW_LIST_FIRST(&queue->receives, sw_request_t, receive.in_queue.node) : NULL;
}

sw_request_t *sw_match_take_receive(const sw_message_header_t *header)
{
    sw_request_t *named = first_receive(header, header->source);
    sw_request_t *any =
        header->group->matching.from_any ? first_receive(header, SW_ANY_SOURCE) : NULL;
    sw_request_t *request =
        !any || (named && named->receive.order < any->receive.order) ? named : any;
    if (request)
        sw_match_remove_receive(request);
    return request;
}

bool sw_match_is_next(const sw_request_t *receive)
{
    const sw_match_node_t *place = &receive->receive.in_queue;
    return place->queue && place->queue->receives.next == &place->node &&
           !receive->group->matching.from_any;
}

sw_message_t *sw_match_take_message(const sw_request_t *request)
{
    queue_t *queue = find_queue(request->group, receive_key(request));
    if (!queue || sw_list_empty(&queue->messages))
        return NULL;
    sw_message_t *message =
        request->rank == SW_ANY_SOURCE
            ? SW_CONTAINER(queue->messages.next, sw_message_t, in_any_queue.node)
            : SW_CONTAINER(queue->messages.next, sw_message_t, in_queue.node);
    sw_match_remove_message(message);
    return message;
}

bool sw_match_has_overtaken(sw_group_t *group, const sw_request_t *receive)
{
    queue_t *queue = receive->number ? find_queue(group, receive_key(receive)) : NULL;
    const sw_message_t *first =
        queue ? SW_LIST_FIRST(&queue->messages, sw_message_t, in_queue.node) : NULL;
    return first && first->header.number < receive->number;
}

const sw_message_t *sw_match_oldest_message(sw_group_t *group, sw_channel_t channel, int64_t tag)
{
    queue_t *queue = find_queue(group, make_key(SW_ANY_SOURCE, channel, tag, SW_MEMORY_CPU));
    return queue ? SW_LIST_FIRST(&queue->messages, sw_message_t, in_any_queue.node) : NULL;
}

const sw_module_t sw_match_module = {.group_closed = on_group_closed};
