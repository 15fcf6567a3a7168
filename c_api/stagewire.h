/* Stagewire moves tensors between the stages of a pipeline.
 *
 * Any thread may call any function. A function that fails leaves its outputs untouched, and
 * sw_last_error() then gives the cause. A child made by fork() cannot use its parent's handles:
 * calls on them return SW_ERR_FORKED, and releasing them does nothing. */
#ifndef STAGEWIRE_H
#define STAGEWIRE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SW_VERSION "0.1.0"
#define SW_API __attribute__((visibility("default")))

#define SW_ANY_SOURCE (-1) /* as the source of a receive */
#define SW_FOREVER (-1)    /* as a timeout */
#define SW_MAX_DIMS 64
#define SW_MAX_RANKS 65536
#define SW_MAX_NAME 64 /* bytes in a group's name */

/* ---- Status ---- */

/* X(constant, value, text). Values never change. */
#define SW_STATUS_LIST(X)                                                                          \
    X(SW_OK, 0, "ok")                                                                              \
    X(SW_PENDING, 1, "still in flight")                                                            \
    X(SW_ERR_INVALID, 2, "invalid argument or setting")                                            \
    X(SW_ERR_MISMATCH, 3, "message does not fit the receive")                                      \
    X(SW_ERR_TIMEOUT, 4, "timed out")                                                              \
    X(SW_ERR_INTERRUPTED, 5, "interrupted")                                                        \
    X(SW_ERR_PEER_DIED, 6, "peer died")                                                            \
    X(SW_ERR_PEER_LEFT, 7, "peer closed the group")                                                \
    X(SW_ERR_CLOSED, 8, "group is closed")                                                         \
    X(SW_ERR_UNDELIVERED, 9, "messages were not delivered")                                        \
    X(SW_ERR_FORKED, 10, "handle belongs to the parent process")                                   \
    X(SW_ERR_UNSUPPORTED, 11, "not supported")                                                     \
    X(SW_ERR_NO_MEMORY, 12, "out of memory")                                                       \
    X(SW_ERR_SYSTEM, 13, "system call failed")                                                     \
    X(SW_ERR_STORE, 14, "store failed")                                                            \
    X(SW_ERR_CUDA, 15, "CUDA call failed")

#define SW_STATUS_ENUMERATOR(constant, value, text) constant = (value),
typedef enum sw_status { SW_STATUS_LIST(SW_STATUS_ENUMERATOR) } sw_status_t;
#undef SW_STATUS_ENUMERATOR

/* The version of the loaded library, and a short text for a status. Both strings are static. */
SW_API const char *sw_version(void);
SW_API const char *sw_status_text(sw_status_t status);

/* Why this thread's last call failed. The library owns the string; it stays valid until this
 * thread's next call. */
SW_API const char *sw_last_error(void);

/* Every blocking call runs the hook about ten times a second, on its own thread and with no lock
 * held. A nonzero result ends the call with SW_ERR_INTERRUPTED; requests stay posted. There is one
 * hook per process. NULL removes it. */
SW_API void sw_set_interrupt_hook(int (*hook)(void));

/* ---- Tensors ---- */

/* X(constant, value, name, bytes per element). Names are PyTorch's. Values never change. */
#define SW_DTYPE_LIST(X)                                                                           \
    X(SW_UINT8, 0, "uint8", 1)                                                                     \
    X(SW_UINT16, 1, "uint16", 2)                                                                   \
    X(SW_UINT32, 2, "uint32", 4)                                                                   \
    X(SW_UINT64, 3, "uint64", 8)                                                                   \
    X(SW_INT8, 4, "int8", 1)                                                                       \
    X(SW_INT16, 5, "int16", 2)                                                                     \
    X(SW_INT32, 6, "int32", 4)                                                                     \
    X(SW_INT64, 7, "int64", 8)                                                                     \
    X(SW_BOOL, 8, "bool", 1)                                                                       \
    X(SW_FLOAT16, 9, "float16", 2)                                                                 \
    X(SW_BFLOAT16, 10, "bfloat16", 2)                                                              \
    X(SW_FLOAT32, 11, "float32", 4)                                                                \
    X(SW_FLOAT64, 12, "float64", 8)                                                                \
    X(SW_COMPLEX32, 13, "complex32", 4)                                                            \
    X(SW_BCOMPLEX32, 14, "bcomplex32", 4)                                                          \
    X(SW_COMPLEX64, 15, "complex64", 8)                                                            \
    X(SW_COMPLEX128, 16, "complex128", 16)                                                         \
    X(SW_FLOAT8_E4M3FN, 17, "float8_e4m3fn", 1)                                                    \
    X(SW_FLOAT8_E4M3FNUZ, 18, "float8_e4m3fnuz", 1)                                                \
    X(SW_FLOAT8_E5M2, 19, "float8_e5m2", 1)                                                        \
    X(SW_FLOAT8_E5M2FNUZ, 20, "float8_e5m2fnuz", 1)                                                \
    X(SW_FLOAT8_E5M3FNU, 21, "float8_e5m3fnu", 1)                                                  \
    X(SW_FLOAT8_E8M0FNU, 22, "float8_e8m0fnu", 1)                                                  \
    X(SW_FLOAT4_E2M1FN_X2, 23, "float4_e2m1fn_x2", 1)                                              \
    X(SW_BITS1X8, 24, "bits1x8", 1)                                                                \
    X(SW_BITS2X4, 25, "bits2x4", 1)                                                                \
    X(SW_BITS4X2, 26, "bits4x2", 1)                                                                \
    X(SW_BITS8, 27, "bits8", 1)                                                                    \
    X(SW_BITS16, 28, "bits16", 2)                                                                  \
    X(SW_UINT1, 29, "uint1", 1)                                                                    \
    X(SW_UINT2, 30, "uint2", 1)                                                                    \
    X(SW_UINT3, 31, "uint3", 1)                                                                    \
    X(SW_UINT4, 32, "uint4", 1)                                                                    \
    X(SW_UINT5, 33, "uint5", 1)                                                                    \
    X(SW_UINT6, 34, "uint6", 1)                                                                    \
    X(SW_UINT7, 35, "uint7", 1)                                                                    \
    X(SW_INT1, 36, "int1", 1)                                                                      \
    X(SW_INT2, 37, "int2", 1)                                                                      \
    X(SW_INT3, 38, "int3", 1)                                                                      \
    X(SW_INT4, 39, "int4", 1)                                                                      \
    X(SW_INT5, 40, "int5", 1)                                                                      \
    X(SW_INT6, 41, "int6", 1)                                                                      \
    X(SW_INT7, 42, "int7", 1)

#define SW_DTYPE_ENUMERATOR(constant, value, name, bytes) constant = (value),
typedef enum sw_dtype { SW_DTYPE_LIST(SW_DTYPE_ENUMERATOR) } sw_dtype_t;
#undef SW_DTYPE_ENUMERATOR

/* Look up a dtype by its name in SW_DTYPE_LIST. */
SW_API sw_status_t sw_dtype_from_name(const char *name, sw_dtype_t *dtype_out);

typedef enum sw_memory { SW_MEMORY_CPU = 0, SW_MEMORY_CUDA = 1 } sw_memory_t;

/* A dense, row-major tensor. Calls copy the struct and the shape, and borrow only the data. */
typedef struct sw_tensor {
    void *data; /* may be NULL when there are no elements */
    const int64_t *shape;
    int ndim; /* 0 for a scalar */
    sw_dtype_t dtype;
    sw_memory_t memory;
    int device;   /* CUDA only: the ordinal of the device, whose primary context is used */
    void *stream; /* CUDA only: the transfer follows the work already queued on this CUstream */
} sw_tensor_t;

/* ---- Stores ---- */

/* A key-value store through which members find each other. It is used only inside
 * sw_group_create(), on the calling thread, and may hold keys left by earlier groups. It must be
 * private to the job: whoever can read it, and runs as the same user, can attach.
 *
 * A callback returns NULL, or the text of its error, which stays valid until the next callback. */
typedef struct sw_store {
    void *context;
    /* Replace the key's value in one step. */
    const char *(*set)(void *context, const char *key, const void *value, size_t size);
    /* Copy up to `capacity` bytes of the value and give its whole size, or 0 if the key is absent.
     * Does not wait for the key. */
    const char *(*get)(void *context, const char *key, void *value, size_t capacity,
                       size_t *size_out);
} sw_store_t;

/* A store kept as files in an existing directory. You own *store_out; release it with
 * sw_file_store_close(). The last process to close removes the store's files. */
SW_API sw_status_t sw_file_store_open(const char *directory, sw_store_t **store_out);
SW_API void sw_file_store_close(sw_store_t *store);

/* ---- Groups ---- */

typedef struct sw_group sw_group_t;

typedef struct sw_group_config {
    size_t struct_size; /* sizeof(sw_group_config_t), so that the struct can grow */
    const sw_store_t *store;
    const char *name; /* the same on every member; keeps groups apart in one store. May be NULL. */
    int rank;
    int size;
    const int *job_ranks; /* what messages call each member; NULL for 0 to size - 1 */
    int64_t timeout_ms;   /* for the other members to arrive, or SW_FOREVER */
} sw_group_config_t;

/* Join a group; blocks until every member has called this. Nothing in `config` is kept.
 * You own *group_out; release it with sw_group_destroy(). */
SW_API sw_status_t sw_group_create(const sw_group_config_t *config, sw_group_t **group_out);

/* Leave the group. Pending receives and barriers fail at once. Unfinished sends get up to
 * STAGEWIRE_FLUSH_TIMEOUT to finish, then fail. Returns SW_ERR_UNDELIVERED if a send of this rank
 * failed or a message to it was never received; the group is closed either way. The handle stays
 * valid, and closing again returns SW_OK. */
SW_API sw_status_t sw_group_close(sw_group_t *group);

/* Leave without waiting for sends. The other members treat this like a death. */
SW_API sw_status_t sw_group_abort(sw_group_t *group);

/* Close the group if it is open and release the handle, which no other thread may be using.
 * The group's requests stay valid. NULL is ignored. */
SW_API void sw_group_destroy(sw_group_t *group);

/* SW_OK while the group is open and no member has died or aborted. Never waits for a peer. Call it
 * regularly while you wait for the members by other means. */
SW_API sw_status_t sw_group_check(sw_group_t *group);

/* A random number that all members share and no other group has. */
SW_API uint64_t sw_group_id(const sw_group_t *group);

/* The ways in which a payload can travel. */
typedef enum sw_path {
    SW_PATH_INLINE = 0,      /* in one frame of the shared ring */
    SW_PATH_SINGLE_COPY = 1, /* read straight from the sender's memory */
    SW_PATH_RING = 2,        /* pipelined through the shared ring */
    SW_PATH_CUDA_IPC = 3,    /* through the sender's staging memory on the GPU */
    SW_PATH_CUDA_HOST = 4    /* through pinned host memory */
} sw_path_t;

/* A static name for the path, or NULL past the last one. */
SW_API const char *sw_path_name(sw_path_t path);

/* How many payload bytes have arrived from `source` in this group by that path. */
SW_API sw_status_t sw_group_bytes_received(sw_group_t *group, int source, sw_path_t path,
                                           uint64_t *bytes_out);

/* ---- Requests ---- */

typedef struct sw_request sw_request_t;

/* Start a transfer; neither call waits for the peer. Messages match in order per group, source,
 * tag and kind of memory.
 *
 * tensor->data is borrowed until the request completes: keep it allocated, and do not write it
 * (send) or use it (receive). You own *request_out; release it with sw_request_free(). */
SW_API sw_status_t sw_isend(sw_group_t *group, const sw_tensor_t *tensor, int destination,
                            int64_t tag, sw_request_t **request_out);
SW_API sw_status_t sw_irecv(sw_group_t *group, const sw_tensor_t *tensor, int source, int64_t tag,
                            sw_request_t **request_out);

/* Enter the group's next barrier. The request completes once every member has entered it.
 * You own *request_out; release it with sw_request_free(). */
SW_API sw_status_t sw_ibarrier(sw_group_t *group, sw_request_t **request_out);

/* SW_PENDING, or the request's outcome. Makes a little progress and never waits. */
SW_API sw_status_t sw_request_test(sw_request_t *request);

/* The same, but only looks: it takes no lock and makes no progress. */
SW_API sw_status_t sw_request_status(const sw_request_t *request);

/* Block until the request completes, and return its outcome; for a CUDA tensor, until the copy has
 * finished on the GPU. After SW_ERR_TIMEOUT or SW_ERR_INTERRUPTED the request is still posted and
 * its data still borrowed. May be repeated. */
SW_API sw_status_t sw_request_wait(sw_request_t *request, int64_t timeout_ms);

/* For a CUDA tensor: block only until the copy is queued, and make later work on `stream` follow
 * it. That work may use the tensor; its memory stays borrowed until the request completes. If the
 * sender dies after this has returned, the request fails and so does every later call on the
 * group. For other requests, the same as sw_request_wait(). */
SW_API sw_status_t sw_request_wait_stream(sw_request_t *request, void *stream, int64_t timeout_ms);

/* The rank whose message a receive matched; SW_ANY_SOURCE while that is not known. */
SW_API int sw_request_source(const sw_request_t *request);

/* Call `callback` once, when the request has completed: on whichever thread notices, or inside this
 * call if it is complete already. A wait on another thread may return first. The callback may post,
 * test and free requests; blocking calls are refused there. `request` is valid while it runs.
 * One callback per request. */
typedef void (*sw_callback_t)(sw_request_t *request, sw_status_t outcome, void *context);
SW_API sw_status_t sw_request_on_completion(sw_request_t *request, sw_callback_t callback,
                                            void *context);

/* Release the handle. This cancels nothing: a transfer in flight goes on, and its data stays
 * borrowed until it ends. NULL is ignored. */
SW_API void sw_request_free(sw_request_t *request);

/* ---- Wait queues ---- */

/* A set of requests, from any groups, handed back in the order in which they complete. */
typedef struct sw_queue sw_queue_t;

/* You own *queue_out; release it with sw_queue_destroy(), which cancels nothing and must not race
 * with other calls on the queue. NULL is ignored. */
SW_API sw_status_t sw_queue_create(sw_queue_t **queue_out);
SW_API void sw_queue_destroy(sw_queue_t *queue);

/* Add a request that is in no queue. The queue takes its own reference, so you may free yours. */
SW_API sw_status_t sw_queue_add(sw_queue_t *queue, sw_request_t *request, void *context);

/* Block until a request has completed, well or badly, and take it out. You receive the queue's
 * reference in *request_out: ask it for the outcome, and release it with sw_request_free().
 * context_out may be NULL. An empty queue is SW_ERR_INVALID. */
SW_API sw_status_t sw_queue_wait_any(sw_queue_t *queue, int64_t timeout_ms,
                                     sw_request_t **request_out, void **context_out);

/* Block until every request has completed, taking each out. Returns the outcome of the first one
 * that fails as soon as it does; those not yet taken stay in the queue. */
SW_API sw_status_t sw_queue_wait_all(sw_queue_t *queue, int64_t timeout_ms);

/* A descriptor for poll() or epoll, readable exactly while the queue holds a completed request.
 * The queue owns it until sw_queue_destroy(); do not read or close it. */
SW_API sw_status_t sw_queue_fd(sw_queue_t *queue, int *fd_out);

#ifdef __cplusplus
}
#endif

#endif
