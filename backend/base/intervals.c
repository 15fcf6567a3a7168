/* A treap, ordered by start. Once a node's place is known, adding or removing it takes fewer than
 * two rotations on average. */
#include "base/intervals.h"

#include <stddef.h>

enum { BELOW, ABOVE };

static uint64_t priority(const sw_interval_t *node)
{
    uint64_t mixed = (uintptr_t)node * 0x9e3779b97f4a7c15;
    return (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15;
}

static bool precedes(const sw_interval_t *a, const sw_interval_t *b)
{
    return a->start != b->start ? a->start < b->start : (uintptr_t)a < (uintptr_t)b;
}

/* The next node on that side, or NULL. */
static sw_interval_t *neighbour(const sw_interval_t *node, int side)
{
    sw_interval_t *next = node->children[side];
    if (next) {
        while (next->children[!side])
            next = next->children[!side];
        return next;
    }
    while (node->parent && node->parent->children[side] == node)
        node = node->parent;
    return node->parent;
}

/* Returns whether `last_end` has changed. */
static bool refresh(sw_interval_t *node)
{
    uintptr_t before = node->last_end;
    node->last_end = node->end;
    for (int side = BELOW; side <= ABOVE; side++) {
        if (node->children[side] && node->children[side]->last_end > node->last_end)
            node->last_end = node->children[side]->last_end;
    }
    return node->last_end != before;
}

/* Puts `next`, which may be NULL, where `node` hangs. */
static void replace(sw_intervals_t *set, const sw_interval_t *node, sw_interval_t *next)
{
    sw_interval_t *parent = node->parent;
    *(parent ? &parent->children[parent->children[ABOVE] == node] : &set->root) = next;
    if (next)
        next->parent = parent;
}

static void rotate_up(sw_intervals_t *set, sw_interval_t *node)
{
    sw_interval_t *parent = node->parent;
    int side = parent->children[ABOVE] == node;
    sw_interval_t *between = node->children[!side];
    replace(set, parent, node);
    parent->children[side] = between;
    if (between)
        between->parent = parent;
    node->children[!side] = parent;
    parent->parent = node;
    node->last_end = parent->last_end;
    refresh(parent);
}

/* The node under which `interval` belongs as a leaf; NULL in an empty set. */
static sw_interval_t *find_parent(const sw_intervals_t *set, const sw_interval_t *interval)
{
    sw_interval_t *finger = set->finger, *parent = NULL;
    if (finger && precedes(finger, interval)) {
        sw_interval_t *next = neighbour(finger, ABOVE);
        if (!next || precedes(interval, next))
            return finger->children[ABOVE] ? next : finger;
    }
    for (sw_interval_t *node = set->root; node; node = node->children[precedes(node, interval)])
        parent = node;
    return parent;
}

/* Every small receive calls these two, and `inline` has the link-time optimiser fold them in. */
inline void sw_intervals_insert(sw_intervals_t *set, sw_interval_t *interval)
{
    sw_interval_t *parent = interval->parent = find_parent(set, interval);
    interval->children[BELOW] = interval->children[ABOVE] = NULL;
    interval->last_end = interval->end;
    *(parent ? &parent->children[precedes(parent, interval)] : &set->root) = interval;
    for (; parent && parent->last_end < interval->end; parent = parent->parent)
        parent->last_end = interval->end;
    while (interval->parent && priority(interval) > priority(interval->parent))
        rotate_up(set, interval);
    set->finger = interval;
}

inline void sw_intervals_remove(sw_intervals_t *set, sw_interval_t *interval)
{
    sw_interval_t **children = interval->children;
    set->finger = neighbour(interval, BELOW);
    while (children[BELOW] && children[ABOVE])
        rotate_up(set, children[priority(children[ABOVE]) > priority(children[BELOW])]);
    replace(set, interval, children[!children[BELOW]]);
    for (sw_interval_t *node = interval->parent; node && refresh(node);)
        node = node->parent;
}

static sw_interval_t *search(sw_interval_t *root, const sw_interval_t *wanted,
                             sw_interval_filter_fn accept)
{
    for (sw_interval_t *node = root; node && node->last_end > wanted->start;
         node = node->children[ABOVE]) {
        sw_interval_t *found = search(node->children[BELOW], wanted, accept);
        if (found || node->start >= wanted->end)
            return found;
        if (node->end > wanted->start && accept(node, wanted))
            return node;
    }
    return NULL;
}

sw_interval_t *sw_intervals_find(const sw_intervals_t *set, const sw_interval_t *wanted,
                                 sw_interval_filter_fn accept)
{
    if (set->disjoint && set->finger && set->finger->end <= wanted->start) {
        const sw_interval_t *next = neighbour(set->finger, ABOVE);
        if (!next || wanted->end <= next->start)
            return NULL;
    }
    return search(set->root, wanted, accept);
}
