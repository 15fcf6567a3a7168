/* The entry points that take handles: they check arguments, and take and drop the engine's lock. */
#include "stagewire.h"

#include "engine/barrier.h"
#include "engine/group.h"
#include "engine/liveness.h"
#include "engine/progress.h"
#include "engine/queue.h"
#include "engine/receive.h"
#include "engine/send.h"

#include <string.h>

#define REQUIRE(pointer)                                                                           \
    do {                                                                                           \
        if (!(pointer))                                                                            \
            return SW_FAIL(SW_ERR_INVALID, #pointer " is NULL");                                   \
    } while (0)

#define IS_OURS(handle) ((handle)->generation == sw_engine.generation)

#define REQUIRE_HANDLE(handle)                                                                     \
    do {                                                                                           \
        REQUIRE(handle);                                                                           \
        if (!IS_OURS(handle))                                                                      \
            return SW_FAIL(SW_ERR_FORKED,                                                          \
                           "this " #handle " belongs to the parent of a forked process");          \
    } while (0)

/* Evaluates `call` under the engine's lock. */
#define LOCKED(call) (sw_engine_lock(), sw_engine_leave(call))

static sw_status_t check_rank(const char *name, int rank, int size)
{
    if (rank >= 0 && rank < size)
        return SW_OK;
    return SW_FAIL(SW_ERR_INVALID, "%s is %d, but the group's ranks are 0 to %d", name, rank,
                   size - 1);
}

static sw_status_t check_may_block(void)
{
    return sw_engine_in_callback() ? SW_FAIL(SW_ERR_INVALID, "a completion callback must not block")
                                   : SW_OK;
}

const char *sw_version(void)
{
    return SW_VERSION;
}

/* ---- Groups ---- */

sw_status_t sw_group_create(const sw_group_config_t *config, sw_group_t **group_out)
{
    REQUIRE(config);
    REQUIRE(group_out);
    if (config->struct_size != sizeof *config)
        return SW_FAIL(SW_ERR_INVALID,
                       "config->struct_size is %zu, but Stagewire " SW_VERSION " expects %zu",
                       config->struct_size, sizeof *config);
    REQUIRE(config->store);
    REQUIRE(config->store->set);
    REQUIRE(config->store->get);
    if (config->size < 1 || config->size > SW_MAX_RANKS)
        return SW_FAIL(SW_ERR_INVALID, "config->size is %d, but must be 1 to %d", config->size,
                       SW_MAX_RANKS);
    SW_TRY(check_rank("config->rank", config->rank, config->size));
    if (config->name && strlen(config->name) > SW_MAX_NAME)
        return SW_FAIL(SW_ERR_INVALID, "config->name is longer than %d bytes", SW_MAX_NAME);
    SW_TRY(check_may_block());
    return sw_group_join(config, group_out);
}

static sw_status_t leave(sw_group_t *group, bool flush)
{
    REQUIRE_HANDLE(group);
    SW_TRY(check_may_block());
    return sw_group_leave(group, flush);
}

sw_status_t sw_group_close(sw_group_t *group)
{
    return leave(group, true);
}

sw_status_t sw_group_abort(sw_group_t *group)
{
    return leave(group, false);
}

void sw_group_destroy(sw_group_t *group)
{
    if (!group || !IS_OURS(group) || check_may_block() != SW_OK)
        return;
    sw_group_leave(group, true);
    sw_group_delete(group);
}

sw_status_t sw_group_check(sw_group_t *group)
{
    REQUIRE_HANDLE(group);
    return LOCKED(sw_liveness_check_group(group));
}

uint64_t sw_group_id(const sw_group_t *group)
{
    return group ? group->id : 0;
}

const char *sw_path_name(sw_path_t path)
{
    static const char *const names[SW_PATH_COUNT] = {
        [SW_PATH_INLINE] = "inline",
        [SW_PATH_SINGLE_COPY] = "single copy",
        [SW_PATH_RING] = "ring",
        [SW_PATH_CUDA_IPC] = "CUDA IPC",
        [SW_PATH_CUDA_HOST] = "CUDA through host memory",
    };
    return (unsigned)path < SW_PATH_COUNT ? names[path] : NULL;
}

sw_status_t sw_group_bytes_received(sw_group_t *group, int source, sw_path_t path,
                                    uint64_t *bytes_out)
{
    REQUIRE_HANDLE(group);
    REQUIRE(bytes_out);
    SW_TRY(check_rank("source", source, group->size));
    if (!sw_path_name(path))
        return SW_FAIL(SW_ERR_INVALID, "path is %d, which is no sw_path_t", (int)path);
    sw_engine_lock();
    *bytes_out = group->members[source].bytes_received[path];
    return sw_engine_leave(SW_OK);
}

/* ---- Posting ---- */

static sw_status_t check_tensor(const sw_tensor_t *tensor, sw_layout_t *layout_out)
{
    REQUIRE(tensor);
    SW_TRY(sw_layout_init(layout_out, (int)tensor->dtype, tensor->ndim, tensor->shape));
    if (tensor->memory != SW_MEMORY_CPU && tensor->memory != SW_MEMORY_CUDA)
        return SW_FAIL(SW_ERR_INVALID, "the tensor's memory is %d, which is no sw_memory_t",
                       (int)tensor->memory);
    if (layout_out->size > 0)
        REQUIRE(tensor->data);
    return SW_OK;
}

static sw_status_t post_locked(sw_request_t *request, const sw_tensor_t *tensor)
{
    SW_TRY(sw_group_usable(request->group));
    if (request->kind == SW_SEND)
        return sw_send_post(request, tensor);
    if (request->kind == SW_RECEIVE)
        return sw_receive_post(request, tensor);
    sw_barrier_post(request);
    return SW_OK;
}

static sw_status_t post(sw_request_t *request, const sw_tensor_t *tensor,
                        sw_request_t **request_out)
{
    if (!request)
        return SW_FAIL_MEMORY();
    sw_status_t status = LOCKED(post_locked(request, tensor));
    if (status == SW_OK)
        *request_out = request;
    else
        sw_request_release(request);
    return status;
}

static sw_status_t post_transfer(sw_request_kind_t kind, sw_group_t *group,
                                 const sw_tensor_t *tensor, int rank, int64_t tag,
                                 sw_request_t **request_out)
{
    sw_layout_t layout;
    REQUIRE_HANDLE(group);
    REQUIRE(request_out);
    SW_TRY(check_tensor(tensor, &layout));
    if (kind == SW_SEND || rank != SW_ANY_SOURCE)
        SW_TRY(check_rank(kind == SW_SEND ? "the destination" : "the source", rank, group->size));
    return post(sw_request_new(kind, group, tensor, &layout, rank, tag), tensor, request_out);
}

sw_status_t sw_isend(sw_group_t *group, const sw_tensor_t *tensor, int destination, int64_t tag,
                     sw_request_t **request_out)
{
    return post_transfer(SW_SEND, group, tensor, destination, tag, request_out);
}

sw_status_t sw_irecv(sw_group_t *group, const sw_tensor_t *tensor, int source, int64_t tag,
                     sw_request_t **request_out)
{
    return post_transfer(SW_RECEIVE, group, tensor, source, tag, request_out);
}

sw_status_t sw_ibarrier(sw_group_t *group, sw_request_t **request_out)
{
    REQUIRE_HANDLE(group);
    REQUIRE(request_out);
    return post(sw_request_new(SW_BARRIER, group, NULL, NULL, SW_ANY_SOURCE, 0), NULL, request_out);
}

/* ---- Requests ---- */

sw_status_t sw_request_status(const sw_request_t *request)
{
    REQUIRE_HANDLE(request);
    return sw_request_outcome(request);
}

sw_status_t sw_request_test(sw_request_t *request)
{
    sw_status_t status = sw_request_status(request);
    return status == SW_PENDING ? LOCKED(sw_request_poll(request)) : status;
}

sw_status_t sw_request_wait(sw_request_t *request, int64_t timeout_ms)
{
    sw_status_t status = sw_request_status(request);
    return status == SW_PENDING ? LOCKED(sw_request_await(request, NULL, timeout_ms)) : status;
}

sw_status_t sw_request_wait_stream(sw_request_t *request, void *stream, int64_t timeout_ms)
{
    sw_status_t status = sw_request_status(request);
    return status == SW_PENDING ? LOCKED(sw_request_await(request, &stream, timeout_ms)) : status;
}

int sw_request_source(const sw_request_t *request)
{
    return request ? atomic_load(&request->source) : SW_ANY_SOURCE;
}

sw_status_t sw_request_on_completion(sw_request_t *request, sw_callback_t callback, void *context)
{
    REQUIRE_HANDLE(request);
    REQUIRE(callback);
    return LOCKED(sw_request_set_callback(request, callback, context));
}

void sw_request_free(sw_request_t *request)
{
    if (request && IS_OURS(request))
        sw_request_release(request);
}

/* ---- Wait queues ---- */

sw_status_t sw_queue_create(sw_queue_t **queue_out)
{
    REQUIRE(queue_out);
    sw_queue_t *queue = sw_queue_new();
    if (!queue)
        return SW_FAIL_MEMORY();
    *queue_out = queue;
    return SW_OK;
}

void sw_queue_destroy(sw_queue_t *queue)
{
    if (!queue || !IS_OURS(queue))
        return;
    sw_engine_lock();
    sw_queue_delete(queue);
    sw_engine_leave(SW_OK);
}

sw_status_t sw_queue_add(sw_queue_t *queue, sw_request_t *request, void *context)
{
    REQUIRE_HANDLE(queue);
    REQUIRE_HANDLE(request);
    return LOCKED(sw_queue_insert(queue, request, context));
}

sw_status_t sw_queue_wait_any(sw_queue_t *queue, int64_t timeout_ms, sw_request_t **request_out,
                              void **context_out)
{
    REQUIRE_HANDLE(queue);
    REQUIRE(request_out);
    sw_request_t *request;
    sw_engine_lock();
    sw_status_t status = sw_queue_take_any(queue, timeout_ms, &request);
    if (status == SW_OK) {
        *request_out = request;
        if (context_out)
            *context_out = request->queue_context;
    }
    return sw_engine_leave(status);
}

sw_status_t sw_queue_wait_all(sw_queue_t *queue, int64_t timeout_ms)
{
    REQUIRE_HANDLE(queue);
    return LOCKED(sw_queue_take_all(queue, timeout_ms));
}

sw_status_t sw_queue_fd(sw_queue_t *queue, int *fd_out)
{
    REQUIRE_HANDLE(queue);
    REQUIRE(fd_out);
    SW_TRY(LOCKED(sw_queue_open_fd(queue)));
    *fd_out = queue->event_fd;
    return SW_OK;
}
