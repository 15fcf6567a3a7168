#include "engine/chore.h"

#include "base/thread.h"
#include "device/arena.h"
#include "engine/cuda.h"
#include "engine/progress.h"

#include <stdlib.h>
#include <string.h>

static void *run(void *argument)
{
    sw_chore_t *chore = argument;
    sw_status_t status = chore->work(chore);
    sw_engine_lock();
    chore->finish(chore, status);
    sw_engine.slow_calls--;
    sw_engine_leave(SW_OK);
    return NULL;
}

void sw_chore_start(sw_chore_t *chore)
{
    if (sw_thread_start("sw-chore", run, chore, NULL) == SW_OK)
        sw_engine.slow_calls++;
    else
        chore->finish(chore, chore->work(chore));
}

typedef struct closing {
    sw_list_t in_engine;
    sw_chore_t chore;
    sw_arena_t arena;
} closing_t;

static sw_status_t close_arena(sw_chore_t *chore)
{
    sw_arena_close(&SW_CONTAINER(chore, closing_t, chore)->arena);
    return SW_OK;
}

static void free_closing(sw_chore_t *chore, sw_status_t unused)
{
    (void)unused;
    sw_engine.arenas_closing--;
    sw_engine.news = true;
    free(SW_CONTAINER(chore, closing_t, chore));
}

void sw_chore_close_arena(sw_arena_t *arena)
{
    sw_arena_close_fds(arena);
    closing_t *closing = arena->views || arena->memory_gpu ? malloc(sizeof *closing) : NULL;
    if (!closing) {
        sw_arena_close(arena);
        return;
    }
    closing->chore = (sw_chore_t){close_arena, free_closing};
    memcpy(&closing->arena, arena, sizeof *arena);
    sw_list_append(&sw_engine.spent_arenas, &closing->in_engine);
    sw_cuda_poll_soon();
}

bool sw_chore_poll(void)
{
    if (sw_list_empty(&sw_engine.spent_arenas) || sw_engine.holds_a_stream)
        return false;
    if (!sw_list_empty(&sw_engine.gpu_waits) || sw_engine.cuda_transfers)
        return true;
    for (sw_list_t *node; (node = sw_list_pop(&sw_engine.spent_arenas));) {
        sw_engine.arenas_closing++;
        sw_chore_start(&SW_CONTAINER(node, closing_t, in_engine)->chore);
    }
    return false;
}
