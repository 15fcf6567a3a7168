#include "pipeline/agreement.h"

#include "base/siphash.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NAMED (UINT64_C(1) << (SW_PIPELINE_BITS - 1))
enum { BELOW, OURS, ABOVE, SIDES };
enum { DISPUTE_SIZE = 400 };

typedef struct agreement {
    sw_entry_t by_pipeline;
    sw_list_t in_all;
    uint64_t declared[SIDES]; /* placements; 0 until heard */
    char name[SW_MAX_NAME + 1];
    char *dispute;
    bool spread;
} agreement_t;

typedef struct sw_agreements {
    sw_table_t by_pipeline;
    sw_list_t all;
    uint64_t unnamed;
} agreements_t;

/* ---- Placements on the wire ---- */

static uint64_t pack(const sw_placement_t *placement)
{
    return (uint64_t)placement->stages_per_rank << 2 | (placement->style == SW_STYLE_V ? 2U : 0U) |
           (placement->ring ? 1U : 0U);
}

static sw_text_t placement_text(uint64_t packed)
{
    return sw_text_of("stages_per_rank=%" PRIu64 ", placement=\"%s\", ring=%s", packed >> 2,
                      packed & 2 ? "v" : "loop", packed & 1 ? "True" : "False");
}

/* ---- The table ---- */

static agreement_t *find(const sw_group_t *group, uint64_t pipeline)
{
    return group->agreements ? SW_TABLE_FIND(&group->agreements->by_pipeline, pipeline, 0,
                                             agreement_t, by_pipeline)
                             : NULL;
}

static agreements_t *get_all(sw_group_t *group)
{
    if (!group->agreements && (group->agreements = calloc(1, sizeof *group->agreements)))
        sw_list_init(&group->agreements->all);
    return group->agreements;
}

/* NULL without memory. */
static agreement_t *get(sw_group_t *group, uint64_t pipeline)
{
    agreement_t *agreement = find(group, pipeline);
    if (!agreement && get_all(group) && (agreement = calloc(1, sizeof *agreement))) {
        sw_table_insert(&group->agreements->by_pipeline, &agreement->by_pipeline, pipeline, 0);
        sw_list_append(&group->agreements->all, &agreement->in_all);
    }
    return agreement;
}

static void drop(sw_group_t *group, agreement_t *agreement)
{
    sw_table_remove(&group->agreements->by_pipeline, &agreement->by_pipeline);
    sw_list_remove(&agreement->in_all);
    free(agreement->dispute);
    free(agreement);
}

static void on_group_closed(sw_group_t *group)
{
    if (!group->agreements)
        return;
    SW_FOR_EACH (agreement_t, agreement, in_all, &group->agreements->all)
        drop(group, agreement);
    sw_table_clear(&group->agreements->by_pipeline);
    free(group->agreements);
    group->agreements = NULL;
}

/* Such as "pipeline 2", or with its name. */
static sw_text_t pipeline_text(const sw_group_t *group, uint64_t pipeline)
{
    const agreement_t *agreement = find(group, pipeline);
    sw_text_t text = {""};
    if (pipeline < NAMED)
        sw_text_append(&text, "pipeline %" PRIu64, pipeline + 1);
    else if (agreement && agreement->declared[OURS])
        sw_text_append(&text, "pipeline \"%s\"", agreement->name);
    else
        sw_text_append(&text, "a named pipeline");
    return text;
}

/* ---- Comparing ---- */

static int rank_on(const sw_group_t *group, int side)
{
    return (group->rank + side - OURS + group->size) % group->size;
}

static void post_to_neighbours(sw_group_t *group, sw_control_t frame, const char *text)
{
    int ranks[] = {rank_on(group, BELOW), rank_on(group, ABOVE)};
    for (int i = 0; i < SW_MIN(2, group->size - 1); i++) {
        if (group->members[ranks[i]].presence == SW_MEMBER_PRESENT)
            sw_group_post_with_body(group, ranks[i], frame, text, strlen(text));
    }
}

static bool belongs_to(const sw_request_t *request, uint64_t pipeline)
{
    return sw_is_stage_channel(request->channel) && sw_tag_pipeline(request->tag) == pipeline;
}

static void spread(sw_group_t *group, agreement_t *agreement)
{
    uint64_t pipeline = agreement->by_pipeline.key[0];
    if (agreement->spread || group->state != SW_GROUP_OPEN)
        return;
    agreement->spread = true;
    post_to_neighbours(group, (sw_control_t){.type = SW_FRAME_DISPUTE, .count = pipeline},
                       agreement->dispute);
    SW_EACH_REQUEST (request, &group->transfers) {
        if (belongs_to(request, pipeline) && !sw_request_has(request, SW_GPU_ENQUEUED))
            sw_request_fail(request, SW_FAIL(SW_ERR_MISMATCH, "%s", agreement->dispute));
    }
}

static void dispute(sw_group_t *group, agreement_t *agreement, const char *text, size_t size)
{
    if (!agreement->dispute &&
        !(agreement->dispute = strndup(text, SW_MIN(size, (size_t)DISPUTE_SIZE)))) {
        sw_group_halt(group, SW_FAIL_MEMORY());
        return;
    }
    spread(group, agreement);
}

/* The agreement may be freed, so that making a pipeline for every step leaves nothing behind. */
static void compare(sw_group_t *group, agreement_t *agreement)
{
    const uint64_t *declared = agreement->declared;
    uint64_t pipeline = agreement->by_pipeline.key[0];
    bool settled = declared[OURS] != 0;
    for (int side = BELOW; declared[OURS] && side < SIDES; side++) {
        settled &= declared[side] || group->size == 1;
        if (!declared[side] || declared[side] == declared[OURS])
            continue;
        sw_text_t text = sw_text_of(
            "the ranks disagree on %s: rank %d has %s, but rank %d has %s",
            pipeline_text(group, pipeline).chars, group->members[group->rank].job_rank,
            placement_text(declared[OURS]).chars, group->members[rank_on(group, side)].job_rank,
            placement_text(declared[side]).chars);
        dispute(group, agreement, text.chars, strlen(text.chars));
    }
    if (agreement->dispute)
        spread(group, agreement);
    else if (settled && pipeline < NAMED)
        drop(group, agreement);
}

sw_status_t sw_agreement_declare(sw_group_t *group, const char *name,
                                 const sw_placement_t *placement, uint64_t *pipeline_out)
{
    SW_TRY(sw_group_usable(group));
    if (!get_all(group))
        return SW_FAIL_MEMORY();
    uint64_t pipeline = name ? NAMED | sw_siphash((uint64_t[2]){0}, name, strlen(name)) % NAMED
                             : group->agreements->unnamed % NAMED;
    agreement_t *agreement = get(group, pipeline);
    if (!agreement)
        return SW_FAIL_MEMORY();
    if (name && agreement->declared[OURS]) {
        if (agreement->declared[OURS] != pack(placement) || strcmp(agreement->name, name) != 0)
            return SW_FAIL(SW_ERR_INVALID, "this rank has made %s with %s. Choose another name",
                           pipeline_text(group, pipeline).chars,
                           placement_text(agreement->declared[OURS]).chars);
    } else {
        group->agreements->unnamed += !name;
        snprintf(agreement->name, sizeof agreement->name, "%s", name ? name : "");
        agreement->declared[OURS] = pack(placement);
        post_to_neighbours(
            group,
            (sw_control_t){.type = SW_FRAME_DECLARE, .count = pipeline, .detail = pack(placement)},
            "");
        compare(group, agreement);
    }
    *pipeline_out = pipeline;
    return SW_OK;
}

bool sw_agreement_on_frame(const sw_inbound_t *inbound)
{
    sw_group_t *group = inbound->group;
    const sw_control_t *frame = inbound->frame;
    if (frame->count >> SW_PIPELINE_BITS)
        return false;
    agreement_t *agreement = get(group, frame->count);
    if (!agreement) {
        sw_group_halt(group, SW_FAIL_MEMORY());
    } else if (frame->type == SW_FRAME_DISPUTE) {
        dispute(group, agreement, inbound->body, inbound->size);
    } else {
        if (frame->index == rank_on(group, BELOW))
            agreement->declared[BELOW] = frame->detail;
        if (frame->index == rank_on(group, ABOVE))
            agreement->declared[ABOVE] = frame->detail;
        compare(group, agreement);
    }
    return true;
}

sw_status_t sw_agreement_check(sw_group_t *group, sw_list_t *parts)
{
    SW_EACH_PART (part, parts) {
        const agreement_t *agreement =
            sw_is_stage_channel(part->channel) ? find(group, sw_tag_pipeline(part->tag)) : NULL;
        if (agreement && agreement->dispute)
            return SW_FAIL(SW_ERR_MISMATCH, "%s", agreement->dispute);
    }
    return SW_OK;
}

static void name_pipeline(const sw_group_t *group, uint64_t pipeline, sw_text_t *text)
{
    sw_text_append(text, "%s", pipeline_text(group, pipeline).chars);
}

const sw_module_t sw_agreement_module = {.group_closed = on_group_closed,
                                         .name_pipeline = name_pipeline};
