#include "engine/accord.h"

#include "base/siphash.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NAMED (UINT64_C(1) << (SW_PIPELINE_BITS - 1))
enum { BELOW, OURS, ABOVE, SIDES };
enum { DISPUTE_SIZE = 400 };

typedef struct accord {
    sw_entry_t by_pipeline;
    sw_list_t in_all;
    uint64_t declared[SIDES]; /* placements; 0 until heard */
    char name[SW_MAX_NAME + 1];
    char *dispute;
    bool spread;
} accord_t;

typedef struct sw_accords {
    sw_table_t by_pipeline;
    sw_list_t all;
    uint64_t unnamed;
    bool disputed;
} accords_t;

/* ---- Placements on the wire ---- */

static uint64_t pack(const sw_placement_t *placement)
{
    return (uint64_t)placement->stages_per_rank << 2 | (placement->style == SW_STYLE_V ? 2U : 0U) |
           (placement->ring ? 1U : 0U);
}

static sw_text_t placement_text(uint64_t packed)
{
    sw_text_t text = {""};
    sw_text_append(&text, "stages_per_rank=%" PRIu64 ", placement=\"%s\", ring=%s", packed >> 2,
                   packed & 2 ? "v" : "loop", packed & 1 ? "True" : "False");
    return text;
}

/* ---- The table ---- */

static accord_t *find(const sw_group_t *group, uint64_t pipeline)
{
    sw_entry_t *entry =
        group->accords ? sw_table_find(&group->accords->by_pipeline, pipeline, 0) : NULL;
    return entry ? SW_CONTAINER(entry, accord_t, by_pipeline) : NULL;
}

static accords_t *get_all(sw_group_t *group)
{
    if (!group->accords && (group->accords = calloc(1, sizeof *group->accords)))
        sw_list_init(&group->accords->all);
    return group->accords;
}

/* NULL without memory. */
static accord_t *get(sw_group_t *group, uint64_t pipeline)
{
    accord_t *accord = find(group, pipeline);
    if (!accord && get_all(group) && (accord = calloc(1, sizeof *accord))) {
        sw_table_insert(&group->accords->by_pipeline, &accord->by_pipeline, pipeline, 0);
        sw_list_append(&group->accords->all, &accord->in_all);
    }
    return accord;
}

static void drop(sw_group_t *group, accord_t *accord)
{
    sw_table_remove(&group->accords->by_pipeline, &accord->by_pipeline);
    sw_list_remove(&accord->in_all);
    free(accord->dispute);
    free(accord);
}

void sw_accord_close(sw_group_t *group)
{
    if (!group->accords)
        return;
    SW_LIST_EACH (node, &group->accords->all)
        drop(group, SW_CONTAINER(node, accord_t, in_all));
    sw_table_clear(&group->accords->by_pipeline);
    free(group->accords);
    group->accords = NULL;
}

sw_text_t sw_accord_text(const sw_group_t *group, uint64_t pipeline)
{
    const accord_t *accord = find(group, pipeline);
    sw_text_t text = {""};
    if (pipeline < NAMED)
        sw_text_append(&text, "pipeline %" PRIu64, pipeline + 1);
    else if (accord && accord->declared[OURS])
        sw_text_append(&text, "pipeline \"%s\"", accord->name);
    else
        sw_text_append(&text, "a named pipeline");
    return text;
}

/* ---- Comparing ---- */

static int rank_on(const sw_group_t *group, int side)
{
    return (group->rank + side - OURS + group->size) % group->size;
}

static void tell_neighbours(sw_group_t *group, sw_control_t frame, const char *text)
{
    int ranks[] = {rank_on(group, BELOW), rank_on(group, ABOVE)};
    for (int i = 0; i < SW_MIN(2, group->size - 1); i++) {
        if (group->members[ranks[i]].presence == SW_MEMBER_PRESENT)
            sw_group_tell_more(group, ranks[i], frame, text, strlen(text));
    }
}

static bool belongs_to(const sw_request_t *request, uint64_t pipeline)
{
    return sw_is_stage_channel(request->channel) && sw_tag_pipeline(request->tag) == pipeline;
}

static void spread(sw_group_t *group, accord_t *accord)
{
    uint64_t pipeline = accord->by_pipeline.key[0];
    if (accord->spread || group->state != SW_GROUP_OPEN)
        return;
    accord->spread = true;
    tell_neighbours(group, (sw_control_t){.type = SW_FRAME_DISPUTE, .count = pipeline},
                    accord->dispute);
    SW_LIST_EACH (node, &group->transfers) {
        sw_request_t *request = SW_CONTAINER(node, sw_request_t, in_group);
        if (belongs_to(request, pipeline) && !sw_request_is_queued(request))
            sw_request_fail(request, SW_FAIL(SW_ERR_MISMATCH, "%s", accord->dispute));
    }
}

static void dispute(sw_group_t *group, accord_t *accord, const char *text, size_t size)
{
    if (!accord->dispute &&
        !(accord->dispute = strndup(text, SW_MIN(size, (size_t)DISPUTE_SIZE)))) {
        sw_group_halt(group, SW_FAIL_MEMORY());
        return;
    }
    group->accords->disputed = true;
    spread(group, accord);
}

/* The accord may be freed, so that making a pipeline for every step leaves nothing behind. */
static void compare(sw_group_t *group, accord_t *accord)
{
    const uint64_t *declared = accord->declared;
    uint64_t pipeline = accord->by_pipeline.key[0];
    bool settled = declared[OURS] != 0;
    for (int side = BELOW; declared[OURS] && side < SIDES; side++) {
        settled &= declared[side] || group->size == 1;
        if (!declared[side] || declared[side] == declared[OURS])
            continue;
        sw_text_t text = {""};
        sw_text_append(&text, "the ranks disagree on %s: rank %d has %s, but rank %d has %s",
                       sw_accord_text(group, pipeline).chars, group->members[group->rank].job_rank,
                       placement_text(declared[OURS]).chars,
                       group->members[rank_on(group, side)].job_rank,
                       placement_text(declared[side]).chars);
        dispute(group, accord, text.chars, strlen(text.chars));
    }
    if (accord->dispute)
        spread(group, accord);
    else if (settled && pipeline < NAMED)
        drop(group, accord);
}

sw_status_t sw_accord_declare(sw_group_t *group, const char *name, const sw_placement_t *placement,
                              uint64_t *pipeline_out)
{
    SW_TRY(sw_group_usable(group));
    if (!get_all(group))
        return SW_FAIL_MEMORY();
    uint64_t pipeline = name ? NAMED | sw_siphash((uint64_t[2]){0}, name, strlen(name)) % NAMED
                             : group->accords->unnamed % NAMED;
    accord_t *accord = get(group, pipeline);
    if (!accord)
        return SW_FAIL_MEMORY();
    if (name && accord->declared[OURS]) {
        if (accord->declared[OURS] != pack(placement) || strcmp(accord->name, name) != 0)
            return SW_FAIL(SW_ERR_INVALID, "this rank has made %s with %s. Choose another name",
                           sw_accord_text(group, pipeline).chars,
                           placement_text(accord->declared[OURS]).chars);
    } else {
        group->accords->unnamed += !name;
        snprintf(accord->name, sizeof accord->name, "%s", name ? name : "");
        accord->declared[OURS] = pack(placement);
        tell_neighbours(
            group,
            (sw_control_t){.type = SW_FRAME_DECLARE, .count = pipeline, .detail = pack(placement)},
            "");
        compare(group, accord);
    }
    *pipeline_out = pipeline;
    return SW_OK;
}

bool sw_accord_on_frame(sw_group_t *group, const sw_control_t *frame, const char *body, size_t size)
{
    if (frame->count >> SW_PIPELINE_BITS)
        return false;
    accord_t *accord = get(group, frame->count);
    if (!accord) {
        sw_group_halt(group, SW_FAIL_MEMORY());
    } else if (frame->type == SW_FRAME_DISPUTE) {
        dispute(group, accord, body, size);
    } else {
        if (frame->index == rank_on(group, BELOW))
            accord->declared[BELOW] = frame->detail;
        if (frame->index == rank_on(group, ABOVE))
            accord->declared[ABOVE] = frame->detail;
        compare(group, accord);
    }
    return true;
}

sw_status_t sw_accord_check(sw_group_t *group, sw_list_t *parts)
{
    if (!group->accords || !group->accords->disputed)
        return SW_OK;
    SW_LIST_EACH (node, parts) {
        const sw_request_t *part = sw_request_part(node);
        const accord_t *accord =
            sw_is_stage_channel(part->channel) ? find(group, sw_tag_pipeline(part->tag)) : NULL;
        if (accord && accord->dispute)
            return SW_FAIL(SW_ERR_MISMATCH, "%s", accord->dispute);
    }
    return SW_OK;
}
