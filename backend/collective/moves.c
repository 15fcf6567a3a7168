/* Broadcast, gather, scatter, all-gather and all-to-all.
 *
 * Large blocks go straight from an input to an output. In a large group, small ones are packed
 * together and forwarded, so that each member deals with a logarithmic number of others. */
#include "collective/algorithms.h"

#include "collective/arithmetic.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_PACKED = 512 << 10 }; /* bytes of all members' blocks */
enum { LEAST_CHAIN_ROUND = 4 * SW_INLINE_MAX };

/* ---- Binomial trees ---- */

/* Places are counted from the root. The subtree at a place covers those up to the next multiple of
 * its lowest set bit, and its parent is the place without that bit. */
static int own_place(const sw_call_t *call)
{
    return sw_call_neighbour(call, -call->root);
}

static int rank_at(const sw_call_t *call, int place)
{
    return (place + call->root) % call->size;
}

static int subtree_size(const sw_call_t *call, int place)
{
    return place == 0 ? call->size : SW_MIN(place & -place, call->size - place);
}

/* The data of the subtree at `place`, which is this member's own or a child's. */
static sw_span_t subtree_data(const sw_run_t *run, int place)
{
    const sw_call_t *call = run->call;
    if (call->kind == SW_BROADCAST)
        return (sw_span_t){call->output.data, call->bytes};
    return (sw_span_t){run->scratch + (size_t)(place - own_place(call)) * call->bytes,
                       (size_t)subtree_size(call, place) * call->bytes};
}

typedef void (*transfer_fn)(sw_run_t *run, int rank, sw_span_t span);

static void with_parent(sw_run_t *run, transfer_fn transfer)
{
    int place = own_place(run->call);
    if (place > 0)
        transfer(run, rank_at(run->call, place & (place - 1)), subtree_data(run, place));
}

/* The largest subtree first, since it has the furthest to go. */
static void with_children(sw_run_t *run, transfer_fn transfer)
{
    int place = own_place(run->call), size = subtree_size(run->call, place);
    for (int offset = SW_MAX_RANKS / 2; offset > 0; offset /= 2) {
        if (offset < size)
            transfer(run, rank_at(run->call, place + offset), subtree_data(run, place + offset));
    }
}

/* Copy a side's blocks to the scratch memory, or back. Block i there is that of the member
 * `first` + i * `direction`. */
static void pack(sw_run_t *run, const sw_side_t *side, int first, int direction, bool outwards)
{
    const sw_call_t *call = run->call;
    for (int i = 0; i < call->size; i++) {
        int rank = (first + i * direction + call->size) % call->size;
        char *block = sw_call_block(call, side, rank).data;
        char *packed = run->scratch + (size_t)i * call->bytes;
        memcpy(outwards ? block : packed, outwards ? packed : block, call->bytes);
    }
}

static bool play_down_tree(sw_run_t *run, size_t round)
{
    const sw_call_t *call = run->call;
    if (round == 0) {
        if (call->kind == SW_SCATTER && call->rank == call->root)
            pack(run, &call->input, call->root, 1, false);
        with_parent(run, sw_round_receive);
        return true;
    }
    with_children(run, sw_round_send);
    if (call->kind == SW_SCATTER)
        sw_round_copy(run, call->output.data, (sw_span_t){run->scratch, call->bytes});
    return false;
}

static bool play_up_tree(sw_run_t *run, size_t round)
{
    const sw_call_t *call = run->call;
    if (round == 0) {
        sw_round_copy(run, run->scratch, (sw_span_t){call->input.data, call->bytes});
        with_children(run, sw_round_receive);
        return true;
    }
    with_parent(run, sw_round_send);
    if (call->rank == call->root)
        pack(run, &call->output, call->root, 1, true);
    return false;
}

/* ---- A pipelined chain, for a large broadcast ---- */

/* The bytes that one round passes on. */
static size_t chain_round(size_t piece)
{
    return SW_MAX(piece, (size_t)LEAST_CHAIN_ROUND);
}

static void each_segment(sw_run_t *run, size_t round, int rank, transfer_fn transfer)
{
    const sw_call_t *call = run->call;
    size_t end = SW_MIN((round + 1) * chain_round(call->piece), call->bytes);
    for (size_t start = round * chain_round(call->piece); start < end; start += call->piece)
        transfer(run, rank,
                 (sw_span_t){call->output.data + start, SW_MIN(call->piece, end - start)});
}

static bool play_chain(sw_run_t *run, size_t round)
{
    const sw_call_t *call = run->call;
    if (round > 0 && own_place(call) < call->size - 1)
        each_segment(run, round - 1, sw_call_neighbour(call, 1), sw_round_send);
    if (own_place(call) > 0)
        each_segment(run, round, sw_call_neighbour(call, -1), sw_round_receive);
    return round * chain_round(call->piece) < call->bytes;
}

/* ---- Straight from each input to each output ---- */

static bool gives(const sw_call_t *call, int from, int to)
{
    return call->kind == SW_GATHER ? to == call->root
                                   : call->kind != SW_SCATTER || from == call->root;
}

static sw_span_t block_for(const sw_call_t *call, int to)
{
    return call->kind == SW_GATHER || call->kind == SW_ALL_GATHER
               ? (sw_span_t){call->input.data, call->bytes}
               : sw_call_block(call, &call->input, to);
}

static sw_span_t block_from(const sw_call_t *call, int from)
{
    return call->kind == SW_SCATTER ? (sw_span_t){call->output.data, call->bytes}
                                    : sw_call_block(call, &call->output, from);
}

/* A round covers the same distances on every member, so both ends of a transfer are posted in the
 * same round. */
static bool play_direct(sw_run_t *run, size_t round)
{
    const sw_call_t *call = run->call;
    int first = (int)round * SW_DIRECT_MEMBERS, end = SW_MIN(first + SW_DIRECT_MEMBERS, call->size);
    for (int distance = first; distance < end; distance++) {
        int to = sw_call_neighbour(call, distance), from = sw_call_neighbour(call, -distance);
        if (distance == 0 && gives(call, from, to))
            sw_round_copy(run, block_from(call, from).data, block_for(call, to));
        if (distance > 0 && gives(call, call->rank, to))
            sw_round_send(run, to, block_for(call, to));
        if (distance > 0 && gives(call, from, call->rank))
            sw_round_receive(run, from, block_from(call, from));
    }
    return end < call->size;
}

static sw_span_t segment_of(const sw_call_t *call, sw_span_t block, size_t segment)
{
    size_t start = SW_MIN(segment * call->piece, block.size);
    return (sw_span_t){block.data + start, SW_MIN(call->piece, block.size - start)};
}

/* The input goes to every member, so each segment is read from memory once, and then from cache. */
static bool play_direct_all_gather(sw_run_t *run, size_t round)
{
    const sw_call_t *call = run->call;
    sw_span_t ours = segment_of(call, block_for(call, call->rank), round);
    for (int distance = 1; distance < call->size; distance++) {
        int from = sw_call_neighbour(call, -distance);
        sw_round_send(run, sw_call_neighbour(call, distance), ours);
        sw_round_receive(run, from, segment_of(call, block_from(call, from), round));
    }
    sw_round_copy(run, segment_of(call, block_from(call, call->rank), round).data, ours);
    return (round + 1) * call->piece < call->largest;
}

/* ---- All-gather and all-to-all in a large group ---- */

static bool play_ring(sw_run_t *run, size_t round)
{
    const sw_call_t *call = run->call;
    int hop = (int)round;
    sw_span_t ours = block_for(call, call->rank);
    if (hop == 0)
        sw_round_copy(run, block_from(call, call->rank).data, ours);
    sw_round_send(run, sw_call_neighbour(call, 1),
                  hop == 0 ? ours : block_from(call, sw_call_neighbour(call, -hop)));
    sw_round_receive(run, sw_call_neighbour(call, -1),
                     block_from(call, sw_call_neighbour(call, -hop - 1)));
    return hop + 2 < call->size;
}

static void exchange_words(sw_run_t *run, int distance)
{
    sw_round_send(run, sw_call_neighbour(run->call, distance),
                  (sw_span_t){(char *)&run->word, sizeof run->word});
    sw_round_receive(run, sw_call_neighbour(run->call, -distance),
                     (sw_span_t){(char *)&run->their_word, sizeof run->their_word});
}

static sw_span_t allocate_block(sw_run_t *run, int rank, size_t count)
{
    size_t element = sw_dtype_size(run->call->signature.dtype);
    char *data = count < SIZE_MAX / element ? malloc(count * element + 1) : NULL;
    if (!data)
        sw_round_fail(run, SW_FAIL_MEMORY());
    run->call->allocated[rank] = (sw_block_t){data, data ? count : 0};
    return (sw_span_t){data, data ? count * element : 0};
}

/* An all-gather round the ring, for counts that are not known. Each hop takes two rounds: the count
 * of the block that is passed on, and then its data. */
static bool play_allocating_all_gather(sw_run_t *run, size_t round)
{
    const sw_call_t *call = run->call;
    int hop = (int)(round + 1) / 2, owner = sw_call_neighbour(call, -hop);
    size_t element = sw_dtype_size(call->signature.dtype);
    sw_block_t passed_on = call->allocated[sw_call_neighbour(call, 1 - hop)];
    if (round == 0) {
        sw_round_copy(run, allocate_block(run, owner, call->bytes / element).data,
                      block_for(call, owner));
    } else if (round % 2) {
        run->word = passed_on.count;
        exchange_words(run, 1);
    } else {
        sw_round_send(run, sw_call_neighbour(call, 1),
                      (sw_span_t){passed_on.data, passed_on.count * element});
        sw_round_receive(run, sw_call_neighbour(call, -1),
                         allocate_block(run, owner, run->their_word));
    }
    return round < 2 * (size_t)(call->size - 1);
}

/* Bruck's: each round doubles the run of blocks, from our own on, that we hold. */
static bool play_packed_all_gather(sw_run_t *run, size_t round)
{
    const sw_call_t *call = run->call;
    int held = 1 << round;
    if (round == 0)
        memcpy(run->scratch, call->input.data, call->bytes);
    if (held >= call->size) {
        pack(run, &call->output, call->rank, 1, true);
        return false;
    }
    size_t size = (size_t)SW_MIN(held, call->size - held) * call->bytes;
    sw_round_send(run, sw_call_neighbour(call, -held), (sw_span_t){run->scratch, size});
    sw_round_receive(run, sw_call_neighbour(call, held),
                     (sw_span_t){run->scratch + (size_t)held * call->bytes, size});
    return true;
}

/* Copy the blocks whose index has `bit` set into a message, or out of one. Gives its size. */
static size_t sift(sw_run_t *run, int bit, char *message, bool into_message)
{
    size_t bytes = run->call->bytes, size = 0;
    for (int i = bit; i < run->call->size; i = (i + 1) | bit, size += bytes) {
        char *block = run->scratch + (size_t)i * bytes;
        memcpy(into_message ? message + size : block, into_message ? block : message + size, bytes);
    }
    return size;
}

/* Bruck's: block i has i places to go, and makes one hop for each bit of i. */
static bool play_packed_all_to_all(sw_run_t *run, size_t round)
{
    const sw_call_t *call = run->call;
    size_t all = (size_t)call->size * call->bytes;
    char *outgoing = run->scratch + all, *incoming = outgoing + all / 2;
    int bit = 1 << round;
    if (round == 0)
        pack(run, &call->input, call->rank, 1, false);
    else
        sift(run, bit / 2, incoming, false);
    if (bit >= call->size) {
        pack(run, &call->output, call->rank, -1, true);
        return false;
    }
    size_t size = sift(run, bit, outgoing, true);
    sw_round_send(run, sw_call_neighbour(call, bit), (sw_span_t){outgoing, size});
    sw_round_receive(run, sw_call_neighbour(call, -bit), (sw_span_t){incoming, size});
    return true;
}

static bool can_pack_all_to_all(const sw_call_t *call)
{
    return !call->input.blocks && !call->output.blocks &&
           (size_t)call->size * call->bytes <= MOST_PACKED;
}

/* A member knows only its own row and column of sizes. So all first find out, by dissemination,
 * whether every member has small blocks of one size. `word` is that size plus 1, or 0. */
static bool play_large_all_to_all(sw_run_t *run, size_t round)
{
    const sw_call_t *call = run->call;
    size_t steps = (size_t)sw_log2_up(call->size);
    if (round == 0)
        run->word = can_pack_all_to_all(call) ? call->bytes + 1 : 0;
    else if (round <= steps && run->their_word != run->word)
        run->word = 0;
    if (round >= steps)
        return (run->word ? play_packed_all_to_all : play_direct)(run, round - steps);
    exchange_words(run, 1 << round);
    return true;
}

/* ---- Choosing ---- */

/* A chain sends each byte once from each member, but takes a round for each member to fill. */
static bool suits_chain(int members, size_t bytes, size_t piece)
{
    return members > 2 && bytes / chain_round(piece) >= (size_t)members;
}

int sw_broadcast_source(const sw_group_t *group, const sw_signature_t *signature)
{
    int place = (group->rank - signature->root + group->size) % group->size;
    size_t element = sw_dtype_name(signature->dtype) ? sw_dtype_size(signature->dtype) : 0;
    size_t bytes = signature->count * element;
    place = suits_chain(group->size, bytes, sw_call_piece(group, bytes)) ? place - 1
                                                                         : place & (place - 1);
    return (place + signature->root) % group->size;
}

sw_algorithm_t sw_algorithm_to_move(const sw_call_t *call)
{
    size_t all = (size_t)call->size * call->bytes;
    if (call->kind == SW_BROADCAST)
        return (sw_algorithm_t){
            suits_chain(call->size, call->bytes, call->piece) ? play_chain : play_down_tree, 0};
    if (call->allocated)
        return (sw_algorithm_t){play_allocating_all_gather, 0};
    if (call->size <= SW_DIRECT_MEMBERS)
        return (sw_algorithm_t){call->kind == SW_ALL_GATHER ? play_direct_all_gather : play_direct,
                                0};
    if (call->kind == SW_ALL_TO_ALL)
        return (sw_algorithm_t){play_large_all_to_all, can_pack_all_to_all(call) ? 2 * all : 0};
    if (call->signature.uneven || all > MOST_PACKED)
        return (sw_algorithm_t){call->kind == SW_ALL_GATHER ? play_ring : play_direct, 0};
    return (sw_algorithm_t){call->kind == SW_GATHER    ? play_up_tree
                            : call->kind == SW_SCATTER ? play_down_tree
                                                       : play_packed_all_gather,
                            all};
}
