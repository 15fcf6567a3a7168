/* The entry points that show what a group is doing. */
#include "stagewire.h"

#include "checks.h"
#include "engine/gpu_wait.h"
#include "engine/inquiry.h"
#include "engine/status.h"
#include "engine/wait.h"
#include "link/interface.h"

#include <stdio.h>
#include <string.h>

const char *sw_path_name(sw_path_t path)
{
    static const char *const names[SW_PATH_COUNT] = {
        [SW_PATH_INLINE] = "inline",
        [SW_PATH_SINGLE_COPY] = "single copy",
        [SW_PATH_RING] = "ring",
        [SW_PATH_CUDA_IPC] = "CUDA IPC",
        [SW_PATH_CUDA_HOST] = "CUDA through host memory",
        [SW_PATH_TCP] = "TCP",
        [SW_PATH_NCCL] = "NCCL",
        [SW_PATH_CUDA_TCP] = "CUDA through host memory and TCP",
    };
    return (unsigned)path < SW_PATH_COUNT ? names[path] : NULL;
}

sw_status_t sw_group_bytes_received(sw_group_t *group, int source, sw_path_t path,
                                    uint64_t *bytes_out)
{
    REQUIRE_HANDLE(group);
    SW_REQUIRE(bytes_out);
    SW_TRY(check_rank("source", source, group->size));
    if (!sw_path_name(path))
        return SW_FAIL(SW_ERR_INVALID, "path is %d, which is no sw_path_t", (int)path);
    sw_engine_lock();
    *bytes_out = group->members[source].bytes_received[path];
    return sw_engine_leave(SW_OK);
}

sw_status_t sw_group_counters(sw_group_t *group, int rank, sw_counters_t *counters_out, size_t size)
{
    REQUIRE_HANDLE(group);
    SW_REQUIRE(counters_out);
    SW_TRY(check_rank("rank", rank, group->size));
    if (size > sizeof *counters_out)
        return SW_FAIL(SW_ERR_INVALID,
                       "size is %zu, but Stagewire " SW_VERSION " has %zu bytes of counters", size,
                       sizeof *counters_out);
    sw_engine_lock();
    sw_progress_step(); /* small messages can sit unread in a ring */
    sw_counters_t counters = sw_status_count(group, rank);
    memcpy(counters_out, &counters, size);
    return sw_engine_leave(SW_OK);
}

sw_status_t sw_group_describe_path(sw_group_t *group, int rank, sw_memory_t memory, char *text_out,
                                   size_t capacity)
{
    REQUIRE_HANDLE(group);
    SW_REQUIRE(text_out);
    SW_TRY(check_rank("rank", rank, group->size));
    sw_engine_lock();
    sw_status_t status = sw_group_usable(group);
    if (status == SW_OK)
        snprintf(text_out, capacity, "%s", sw_status_describe_link(group, rank, memory).chars);
    return sw_engine_leave(status);
}

sw_status_t sw_group_address(const sw_group_t *group, char *text_out, size_t capacity)
{
    REQUIRE_HANDLE(group);
    SW_REQUIRE(text_out);
    snprintf(text_out, capacity, "%s", sw_inet_text(&group->inet).chars);
    return SW_OK;
}

static sw_status_t explain(sw_request_t *request, sw_text_t *report)
{
    if (!request->group)
        return SW_OK;
    sw_wait_begin(request);
    sw_status_t status = sw_inquiry_run(request, report);
    sw_wait_end(request);
    return status;
}

sw_status_t sw_request_explain(sw_request_t *request, char *text_out, size_t capacity)
{
    REQUIRE_HANDLE(request);
    SW_REQUIRE(text_out);
    SW_TRY(check_may_block());
    sw_text_t report = {""};
    SW_TRY(LOCKED(explain(request, &report)));
    snprintf(text_out, capacity, "%s", report.chars);
    return SW_OK;
}

sw_status_t sw_collective_begin(sw_group_t *group, const char *name, sw_request_t **request_out)
{
    SW_TRY(check_post(SW_COLLECTIVE, group, SW_ANY_SOURCE, request_out));
    SW_REQUIRE(name);
    sw_request_t *request;
    SW_TRY(
        sw_request_new(SW_COLLECTIVE, group, NULL, (sw_route_t){.rank = SW_ANY_SOURCE}, &request));
    snprintf(request->collective_name, sizeof request->collective_name, "%s", name);
    return post_request(request, request_out);
}

static sw_status_t check_collective(const sw_request_t *request)
{
    REQUIRE_HANDLE(request);
    if (request->kind != SW_COLLECTIVE)
        return SW_FAIL(SW_ERR_INVALID, "the request is not from sw_collective_begin()");
    return SW_OK;
}

static sw_status_t watch_collective(sw_request_t *request)
{
    if (!request->group || request->gpu_wait)
        return request->failure == SW_OK ? SW_OK : sw_request_failure(request);
    SW_TRY(sw_gpu_wait_begin(request, 0));
    if (sw_tracing()) /* its caller learns of the end too late for a trace */
        sw_trace_request(request);
    return SW_OK;
}

sw_status_t sw_collective_watch(sw_request_t *request)
{
    SW_TRY(check_collective(request));
    return LOCKED(watch_collective(request));
}

static sw_status_t end_collective(sw_request_t *request, bool only_queued)
{
    SW_TRY(check_collective(request));
    sw_engine_lock();
    if (request->group) {
        request->group->collective_on_gpu = only_queued;
        sw_request_complete(request);
    }
    return sw_engine_leave(SW_OK);
}

sw_status_t sw_collective_end(sw_request_t *request)
{
    return end_collective(request, false);
}

sw_status_t sw_collective_queued(sw_request_t *request)
{
    return end_collective(request, true);
}
