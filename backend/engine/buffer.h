/* The cache behind sw_buffer_new() and sw_buffer_free(), which need no lock.
 *
 * Faulting fresh pages in costs several times as much as filling them, so a large buffer that has
 * been freed waits a moment for the next payload of its size. sw_buffer_free() also takes memory
 * from malloc(). */
#pragma once

/* Buffers are cached only between these two, since the progress thread is what expires them. */
void sw_buffers_open(void);
void sw_buffers_close(void);
/* Call under the engine's lock, whenever the progress thread has been kicked. */
void sw_buffers_set_timer(void);

/* For the fork handlers. Take it last. */
void sw_buffers_lock(void);
void sw_buffers_unlock(void);
