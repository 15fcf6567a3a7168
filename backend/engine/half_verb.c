#include "engine/half_verb.h"

#include "engine/describe.h"

#include <stdlib.h>

typedef struct sw_half_verb {
    struct sw_half_verb *next;
    sw_channel_t channel;
    int64_t tag;
} half_verb_t;

static half_verb_t **find_half_verb(sw_group_t *group, const sw_request_t *part)
{
    half_verb_t **place = &group->half_verbs;
    while (*place && !(part->kind == SW_RECEIVE && (*place)->channel == part->channel &&
                       (*place)->tag == part->tag))
        place = &(*place)->next;
    return place;
}

void sw_half_verb_note(sw_group_t *group, const sw_request_t *part)
{
    half_verb_t **place = find_half_verb(group, part);
    if (*place)
        return;
    if ((*place = malloc(sizeof **place)))
        **place = (half_verb_t){NULL, part->channel, part->tag};
    else
        sw_group_halt(group, SW_FAIL_MEMORY());
}

static void remove_half_verb(half_verb_t **place)
{
    half_verb_t *removed = *place;
    *place = removed->next;
    free(removed);
}

sw_status_t sw_half_verb_check(sw_group_t *group, sw_list_t *parts)
{
    if (!group->half_verbs || sw_list_empty(parts))
        return SW_OK;
    bool sends = sw_request_part(parts->next)->kind == SW_SEND; /* a verb's sends come first */
    SW_LIST_EACH (node, parts) {
        const sw_request_t *part = sw_request_part(node);
        half_verb_t **place = find_half_verb(group, part);
        if (*place && sends)
            return SW_FAIL(SW_ERR_INVALID,
                           "%s gave up a verb that had already sent, and would now send again. "
                           "First %s with a verb that only receives",
                           sw_group_self_text(group).chars, sw_request_text(part).chars);
        if (*place)
            remove_half_verb(place);
    }
    return SW_OK;
}

void sw_half_verb_close(sw_group_t *group)
{
    while (group->half_verbs)
        remove_half_verb(&group->half_verbs);
}
