/* The part of NCCL that we call, loaded at run time. Declared here so that the library builds
 * without it; tests/c/driver_abi.cc checks it. */
#pragma once

#include "device/gpu.h"

enum { SW_NCCL_SUCCESS = 0, SW_NCCL_INVALID_USAGE = 5, SW_NCCL_IN_PROGRESS = 7, SW_NCCL_UINT8 = 1 };
/* Before 2.27 a thread has one launch at a time, which other threads cannot abort. */
enum { SW_NCCL_OLDEST = 22700 };

typedef struct sw_nccl_id {
    char bytes[128];
} sw_nccl_id_t;

/* ncclConfig_t as of 2.14. Later versions read its size, and default the fields that it lacks. */
typedef struct sw_nccl_config {
    size_t size;
    unsigned magic, version;
    int blocking, next_field;
} sw_nccl_config_t;

/* X(result, symbol, parameters). Communicators and streams are void *. */
/* clang-format off */
#define SW_NCCL_FUNCTIONS(X)                                                                       \
    X(int, ncclGetVersion, (int *))                                                                \
    X(const char *, ncclGetErrorString, (int))                                                     \
    X(const char *, ncclGetLastError, (void *))                                                    \
    X(int, ncclGetUniqueId, (sw_nccl_id_t *))                                                      \
    X(int, ncclCommInitRankConfig, (void **, int, sw_nccl_id_t, int, void *))                      \
    X(int, ncclCommGetAsyncError, (void *, int *))                                                 \
    X(int, ncclCommAbort, (void *))                                                                \
    X(int, ncclGroupStart, (void))                                                                 \
    X(int, ncclGroupEnd, (void))                                                                   \
    X(int, ncclSend, (const void *, size_t, int, int, void *, void *))                             \
    X(int, ncclRecv, (void *, size_t, int, int, void *, void *))
/* clang-format on */

#define SW_NCCL_FIELD(result, symbol, parameters) result(*symbol) parameters;
typedef struct sw_nccl {
    SW_NCCL_FUNCTIONS(SW_NCCL_FIELD)
} sw_nccl_t;

extern sw_nccl_t sw_nccl;

/* Fill the table from the NCCL that the process has loaded, or else from the system's. Does not
 * start CUDA. Returns NULL, or a static text that says why NCCL cannot be used. Thread-safe, and
 * slow the first time. */
const char *sw_nccl_load(void);

/* SW_PENDING for ncclInProgress. */
sw_status_t sw_nccl_check(int result, const char *function);
#define SW_NCCL(symbol, ...) sw_nccl_check(sw_nccl.symbol(__VA_ARGS__), #symbol)
/* Whether this thread is inside an ncclGroupStart(). If so, asking launches what that group holds,
 * so ask only where that is fatal anyway. */
bool sw_nccl_is_in_group(void);

/* One end of a two-rank communicator that carries one direction. Its calls never wait for the other
 * end, since only such a communicator can be aborted at any time. Starts zeroed. */
typedef struct sw_comm {
    sw_gpu_t *gpu;
    void *stream;
    void *handle; /* NULL before it is opened, and once it is aborted */
    int role;
    bool connected; /* a launch has finished */
    void *aborted_handle;
    struct sw_comm *next_aborted;
    bool aborting; /* cleared by the abort's thread, as its last access */
} sw_comm_t;

enum { SW_COMM_SENDER = 0, SW_COMM_RECEIVER = 1 };

/* Begin to join the other end. Release with sw_comm_abort() and sw_comm_close(), also on failure.
 */
sw_status_t sw_comm_open(sw_comm_t *comm, const sw_nccl_id_t *id, int role);
/* Add a send to the other end, or a receive from it, to this thread's NCCL group. */
sw_status_t sw_comm_move(const sw_comm_t *comm, bool sending, void *bytes, size_t size);
/* SW_PENDING while its opening or its last launch goes on, else SW_OK or its error. */
sw_status_t sw_comm_test(const sw_comm_t *comm);
/* Add an open communicator to a set for sw_comm_abort(). The set starts as NULL. */
void sw_comm_add_to_abort(sw_comm_t *comm, sw_comm_t **set);
/* Abort a set of communicators, which ends their kernels. That can block until the GPU is idle, so
 * a thread does it. If none can be started they stay open; try again. The communicators of one
 * unfinished launch must be in one set. */
void sw_comm_abort(sw_comm_t *set);
/* True if the communicator is not open, and no abort is under way. */
bool sw_comm_is_idle(const sw_comm_t *comm);
/* Waits for an abort that is under way, and so for the GPU. */
void sw_comm_close(sw_comm_t *comm);
