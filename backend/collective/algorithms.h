/* The algorithms. Each choice depends only on the signature, the group's size and whether it spans
 * hosts, so members that agree on the signature make the same one, and every run folds the same
 * operands in the same order. */
#pragma once

#include "collective/round.h"

/* For a reduce, an all-reduce or a reduce-scatter: reductions.c */
sw_algorithm_t sw_algorithm_to_reduce(const sw_call_t *call);
/* For the collectives that only move data: moves.c */
sw_algorithm_t sw_algorithm_to_move(const sw_call_t *call);

/* The member from which this one, which is not the root, receives that broadcast. */
int sw_broadcast_source(const sw_group_t *group, const sw_signature_t *signature);

/* The member that is `distance` places on, or back. */
static inline int sw_call_neighbour(const sw_call_t *call, int distance)
{
    int rank = call->rank + distance;
    return rank < 0 ? rank + call->size : rank >= call->size ? rank - call->size : rank;
}
