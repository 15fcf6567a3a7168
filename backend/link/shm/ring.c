#include "link/shm/ring.h"

/* A record is a length word and the frame, padded to whole cache lines. */
enum { LENGTH_WORD = 8 };
/* The reader hands room back only every RELEASE_STEP bytes. A blocked writer has left far more than
 * that to read, so it is always woken. */
enum { RELEASE_STEP = 16 << 10, MOST_PREPARED = 9 << 10, READ_AHEAD = 1 << 10 };
#define NOTHING_YET UINT64_C(0)
#define CONTINUES_AT_START UINT64_MAX

static _Atomic uint64_t *length_at(sw_ring_t *ring, uint64_t position)
{
    return (_Atomic uint64_t *)&ring->bytes[position % SW_RING_CAPACITY];
}

static uint64_t record_size(size_t frame_size)
{
    return (LENGTH_WORD + frame_size + SW_CACHE_LINE - 1) & ~(uint64_t)(SW_CACHE_LINE - 1);
}

static uint64_t room_before_end(uint64_t position)
{
    return SW_RING_CAPACITY - position % SW_RING_CAPACITY;
}

/* Records are contiguous, so one that would straddle the end starts the next lap. */
static uint64_t record_start(uint64_t position, size_t frame_size)
{
    uint64_t room = room_before_end(position);
    return record_size(frame_size) <= room ? position : position + room;
}

void *sw_ring_reserve(sw_ring_writer_t *writer, size_t size)
{
    sw_ring_t *ring = writer->ring;
    uint64_t start = record_start(writer->position, size);
    uint64_t end = start + record_size(size) + LENGTH_WORD; /* we clear the next length too */
    for (int attempt = 0; end - writer->known_read_position > SW_RING_CAPACITY; attempt++) {
        if (attempt == 2)
            return NULL;
        /* Pairs with sw_ring_release(): either we see the new room, or the reader sees the flag. */
        if (attempt == 1)
            atomic_store(&ring->writer_blocked, true);
        writer->known_read_position = atomic_load(&ring->read_position);
    }
    return (char *)length_at(ring, start) + LENGTH_WORD;
}

static void prefetch_for_write(const void *line)
{
#if defined(__x86_64__)
    __asm__("prefetchw %0" : : "m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

/* The next record is likely to be of this size too. Fetching its lines now, while this one travels,
 * leaves only the line that the reader polls to be fetched when it is due. */
static void prepare_next(sw_ring_writer_t *writer, uint64_t size)
{
    uint64_t end = writer->position + size;
    writer->cleared = 0;
    if (size > MOST_PREPARED || end + LENGTH_WORD - writer->known_read_position > SW_RING_CAPACITY)
        return;
    atomic_store_explicit(length_at(writer->ring, end), NOTHING_YET, memory_order_relaxed);
    writer->cleared = end;
    for (uint64_t line = writer->position + SW_CACHE_LINE; line < end; line += SW_CACHE_LINE)
        prefetch_for_write(length_at(writer->ring, line));
}

void sw_ring_fill(sw_ring_writer_t *writer, void *place, const void *bytes, size_t size)
{
    if (size > MOST_PREPARED)
        sw_copier_copy(&writer->copier, place, bytes, size);
    else
        sw_copy(place, bytes, size);
}

void sw_ring_commit(sw_ring_writer_t *writer, size_t size)
{
    sw_ring_t *ring = writer->ring;
    uint64_t start = record_start(writer->position, size);
    uint64_t end = start + record_size(size);
    /* Otherwise the reader would take last lap's payload for a length. */
    if (end != writer->cleared)
        atomic_store_explicit(length_at(ring, end), NOTHING_YET, memory_order_relaxed);
    /* Pairs with sw_ring_peek(): the frame is filled before its length shows. */
    atomic_store_explicit(length_at(ring, start), size, memory_order_release);
    if (start != writer->position)
        atomic_store_explicit(length_at(ring, writer->position), CONTINUES_AT_START,
                              memory_order_release);
    writer->position = end;
    prepare_next(writer, end - start);
}

void sw_ring_mark_urgent(sw_ring_writer_t *writer)
{
    /* Pairs with sw_ring_has_urgent_frame(): the frames are there when the mark shows. */
    atomic_store_explicit(&writer->ring->urgent_position, writer->position, memory_order_release);
}

bool sw_ring_drained_some(const sw_ring_writer_t *writer)
{
    return atomic_load(&writer->ring->read_position) != writer->known_read_position;
}

bool sw_ring_has_frame(const sw_ring_reader_t *reader)
{
    return atomic_load(length_at(reader->ring, reader->position)) != NOTHING_YET;
}

bool sw_ring_has_urgent_frame(const sw_ring_reader_t *reader)
{
    return atomic_load(&reader->ring->urgent_position) > reader->position;
}

const void *sw_ring_peek(sw_ring_reader_t *reader, size_t *size_out)
{
    /* Pairs with sw_ring_commit(). */
    uint64_t size =
        atomic_load_explicit(length_at(reader->ring, reader->position), memory_order_acquire);
    if (size == NOTHING_YET)
        return NULL;
    if (size == CONTINUES_AT_START) {
        reader->position += room_before_end(reader->position);
        size = atomic_load_explicit(length_at(reader->ring, 0), memory_order_acquire);
    }
    bool sane = size <= SW_RING_MAX_FRAME && record_size(size) <= room_before_end(reader->position);
    *size_out = sane ? size : 0;
    const char *record = (char *)length_at(reader->ring, reader->position);
    /* The payload can cross while the envelope is being matched. */
    for (size_t at = SW_CACHE_LINE; at < LENGTH_WORD + *size_out && at < READ_AHEAD;
         at += SW_CACHE_LINE)
        __builtin_prefetch(record + at);
    return record + LENGTH_WORD;
}

bool sw_ring_release(sw_ring_reader_t *reader, size_t size)
{
    sw_ring_t *ring = reader->ring;
    reader->position += record_size(size);
    if (reader->position - reader->released < RELEASE_STEP)
        return false;
    reader->released = reader->position;
    /* Pairs with sw_ring_reserve(): we have finished reading before the room is reused. */
    atomic_store(&ring->read_position, reader->position);
    return atomic_load(&ring->writer_blocked) && atomic_exchange(&ring->writer_blocked, false);
}
