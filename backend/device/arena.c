#include "device/arena.h"

#include "base/error.h"
#include "base/system.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { CELL_ALIGNMENT = 512 };

/* The arena as one GPU sees it. Each has its own host mapping, since one range of addresses can be
 * registered only once. */
typedef struct sw_arena_view {
    struct sw_arena_view *next;
    sw_gpu_t *gpu;
    void *host;
    bool registered, mapped;
    sw_device_pointer_t words, reserved, cells;
} view_t;

static size_t shared_size(const sw_arena_t *arena)
{
    return sizeof(sw_arena_words_t) + (arena->in_host_memory ? arena->size : 0);
}

static void close_view(const sw_arena_t *arena, view_t *view)
{
    int entered = sw_gpu_enter(view->gpu);
    if (view->mapped)
        sw_driver.cuMemUnmap(view->reserved, arena->size);
    if (view->reserved)
        sw_driver.cuMemAddressFree(view->reserved, arena->size);
    if (view->registered)
        sw_driver.cuMemHostUnregister(view->host);
    sw_gpu_leave(entered);
    if (view->host)
        munmap(view->host, shared_size(arena));
    free(view);
}

void sw_arena_close(sw_arena_t *arena)
{
    for (view_t *view = arena->views; view; view = arena->views) {
        arena->views = view->next;
        close_view(arena, view);
    }
    if (arena->has_memory)
        sw_driver.cuMemRelease(arena->memory);
    arena->has_memory = false;
    if (arena->words)
        munmap(arena->words, shared_size(arena));
    arena->words = NULL;
    for (int i = 0; i < SW_ARENA_FDS; i++)
        sw_fd_close(&arena->fds[i]);
}

static sw_status_t map_device_memory(sw_arena_t *arena, view_t *view)
{
    if (!arena->has_memory)
        SW_TRY(SW_CU(cuMemImportFromShareableHandle, &arena->memory,
                     (void *)(intptr_t)arena->fds[SW_ARENA_DEVICE_FD], SW_CU_HANDLE_POSIX_FD));
    arena->has_memory = true;
    SW_TRY(SW_CU(cuMemAddressReserve, &view->reserved, arena->size, 0, 0, 0));
    SW_TRY(SW_CU(cuMemMap, view->reserved, arena->size, 0, arena->memory, 0));
    view->mapped = true;
    view->cells = view->reserved;
    sw_cu_access_t access = {{SW_CU_LOCATION_DEVICE, view->gpu->ordinal}, SW_CU_ACCESS_READ_WRITE};
    return SW_CU(cuMemSetAccess, view->reserved, arena->size, &access, 1);
}

static sw_status_t open_view(sw_arena_t *arena, view_t *view)
{
    SW_TRY(sw_shared_map(arena->fds[SW_ARENA_SHARED_FD], shared_size(arena), &view->host));
    SW_TRY(SW_CU(cuMemHostRegister_v2, view->host, shared_size(arena),
                 SW_CU_REGISTER_PORTABLE | SW_CU_REGISTER_DEVICE_MAP));
    view->registered = true;
    SW_TRY(SW_CU(cuMemHostGetDevicePointer_v2, &view->words, view->host, 0));
    if (!arena->in_host_memory)
        return map_device_memory(arena, view);
    view->cells = view->words + sizeof(sw_arena_words_t);
    return SW_OK;
}

static view_t *find_view(const sw_arena_t *arena, const sw_gpu_t *gpu)
{
    view_t *view = arena->views;
    while (view && view->gpu != gpu)
        view = view->next;
    return view;
}

sw_status_t sw_arena_attach(sw_arena_t *arena, sw_gpu_t *gpu)
{
    if (find_view(arena, gpu))
        return SW_OK;
    view_t *view = malloc(sizeof *view);
    if (!view)
        return SW_FAIL_MEMORY();
    *view = (view_t){.next = arena->views, .gpu = gpu};
    sw_status_t status = open_view(arena, view);
    if (status == SW_OK)
        arena->views = view;
    else
        close_view(arena, view);
    return status;
}

static void describe(sw_arena_t *arena, size_t size, bool in_host_memory)
{
    size_t cell_units = (size / SW_ARENA_CELLS + CELL_ALIGNMENT - 1) / CELL_ALIGNMENT;
    *arena = (sw_arena_t){.size = size,
                          .cell_size = cell_units * CELL_ALIGNMENT,
                          .in_host_memory = in_host_memory,
                          .fds = {-1, -1}};
}

static sw_status_t map_words(sw_arena_t *arena)
{
    if (arena->size == 0 || arena->size % SW_ARENA_ALIGNMENT)
        return SW_FAIL(SW_ERR_INVALID, "staging memory of %zu bytes is not whole pages",
                       arena->size);
    return sw_shared_map(arena->fds[SW_ARENA_SHARED_FD], shared_size(arena),
                         (void **)&arena->words);
}

sw_status_t sw_arena_adopt(sw_arena_t *arena, const int fds[SW_ARENA_FDS], size_t size,
                           bool in_host_memory)
{
    describe(arena, size, in_host_memory);
    for (int i = 0; i < SW_ARENA_FDS; i++)
        arena->fds[i] = fds[i];
    sw_status_t status = map_words(arena);
    if (status != SW_OK)
        sw_arena_close(arena);
    return status;
}

sw_status_t sw_arena_mirror(sw_arena_t *arena, size_t size)
{
    int fds[SW_ARENA_FDS] = {-1, -1};
    SW_TRY(sw_shared_create("stagewire-mirror", sizeof(sw_arena_words_t) + size,
                            &fds[SW_ARENA_SHARED_FD]));
    return sw_arena_adopt(arena, fds, size, true);
}

static sw_status_t create_device_memory(sw_arena_t *arena, const sw_gpu_t *gpu)
{
    sw_cu_allocation_t allocation = {.type = SW_CU_ALLOCATION_PINNED,
                                     .handle_types = SW_CU_HANDLE_POSIX_FD,
                                     .location = {SW_CU_LOCATION_DEVICE, gpu->ordinal}};
    int fd;
    SW_TRY(SW_CU(cuMemCreate, &arena->memory, arena->size, &allocation, 0));
    arena->has_memory = true;
    SW_TRY(SW_CU(cuMemExportToShareableHandle, &fd, arena->memory, SW_CU_HANDLE_POSIX_FD, 0));
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    return (arena->fds[SW_ARENA_DEVICE_FD] = sw_fd_own(fd)) < 0 ? SW_FAIL_MEMORY() : SW_OK;
}

static sw_status_t create_parts(sw_arena_t *arena, sw_gpu_t *gpu)
{
    SW_TRY(
        sw_shared_create("stagewire-arena", shared_size(arena), &arena->fds[SW_ARENA_SHARED_FD]));
    SW_TRY(map_words(arena));
    if (!arena->in_host_memory)
        SW_TRY(create_device_memory(arena, gpu));
    return sw_arena_attach(arena, gpu);
}

sw_status_t sw_arena_create(sw_arena_t *arena, sw_gpu_t *gpu, size_t size, bool in_host_memory)
{
    describe(arena, size - size % SW_ARENA_ALIGNMENT, in_host_memory);
    sw_status_t status = create_parts(arena, gpu);
    if (status != SW_OK)
        sw_arena_close(arena);
    return status;
}

bool sw_arena_holds(const sw_arena_t *arena, const sw_slot_t *slot)
{
    return slot->size > 0 && slot->cell < arena->size / arena->cell_size &&
           slot->size <= arena->size - slot->cell * arena->cell_size;
}

static sw_device_pointer_t word_address(const sw_arena_t *arena, const view_t *view,
                                        const _Atomic uint32_t *word)
{
    return view->words + (size_t)((const char *)word - (const char *)arena->words);
}

sw_status_t sw_arena_fill(sw_arena_t *arena, sw_gpu_t *gpu, const sw_slot_t *slot, const void *from,
                          void *stream)
{
    const view_t *view = find_view(arena, gpu);
    SW_TRY(SW_CU(cuMemcpyAsync, view->cells + slot->cell * arena->cell_size, (uintptr_t)from,
                 slot->size, stream));
    return SW_CU(cuStreamWriteValue32_v2, stream,
                 word_address(arena, view, &arena->words->filled[slot->cell]), slot->sequence, 0);
}

sw_status_t sw_arena_drain(sw_arena_t *arena, sw_gpu_t *gpu, const sw_slot_t *slot, void *to,
                           void *stream)
{
    const view_t *view = find_view(arena, gpu);
    if (!sw_arena_is_filled(arena, slot))
        SW_TRY(SW_CU(cuStreamWaitValue32_v2, stream,
                     word_address(arena, view, &arena->words->filled[slot->cell]), slot->sequence,
                     SW_CU_WAIT_VALUE_GEQ));
    SW_TRY(SW_CU(cuMemcpyAsync, (uintptr_t)to, view->cells + slot->cell * arena->cell_size,
                 slot->size, stream));
    return SW_CU(cuStreamWriteValue32_v2, stream,
                 word_address(arena, view, &arena->words->drained[slot->cell]), slot->sequence, 0);
}

char *sw_arena_bytes(const sw_arena_t *arena, const sw_slot_t *slot)
{
    return (char *)(arena->words + 1) + slot->cell * arena->cell_size;
}

void sw_arena_mark_filled(sw_arena_t *arena, const sw_slot_t *slot)
{
    atomic_store(&arena->words->filled[slot->cell], slot->sequence);
}

bool sw_arena_is_filled(const sw_arena_t *arena, const sw_slot_t *slot)
{
    return atomic_load(&arena->words->filled[slot->cell]) == slot->sequence;
}

bool sw_arena_is_free(const sw_arena_t *arena, const sw_slot_t *slot)
{
    return atomic_load(&arena->words->drained[slot->cell]) == slot->sequence &&
           sw_arena_is_filled(arena, slot);
}

uint32_t sw_arena_next_sequence(const sw_arena_t *arena, uint32_t cell)
{
    return atomic_load(&arena->words->filled[cell]) + 2;
}

void sw_arena_discard(sw_arena_t *arena, const sw_slot_t *slot)
{
    atomic_store(&arena->words->drained[slot->cell], slot->sequence);
}

void sw_arena_force(sw_arena_t *arena, const sw_slot_t *slot)
{
    /* The odd value passes the wait, and keeps a live sender from reusing the cells before its own
     * copy has landed. */
    uint32_t unfilled = slot->sequence - 2;
    atomic_compare_exchange_strong(&arena->words->filled[slot->cell], &unfilled,
                                   slot->sequence + 1);
}
