/* An intrusive, circular, doubly linked list. A node outside any list points at itself. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Without may_alias, GCC 12 can miss that unlinking an item changes the list's head, and keep the
 * old head in a register for a whole loop. */
typedef struct __attribute__((may_alias)) sw_list {
    struct sw_list *prev, *next;
} sw_list_t;

#define SW_CONTAINER(pointer, type, field) ((type *)((char *)(pointer) - offsetof(type, field)))

#define SW_LIST_INIT(list) {&(list), &(list)}

static inline void *sw_list_item(const sw_list_t *list, sw_list_t *node, size_t offset)
{
    return node && node != list ? (char *)node - offset : NULL;
}

/* The first item, or NULL if there is none. SW_LIST_POP() also removes it. */
#define SW_LIST_FIRST(list, type, field)                                                           \
    ((type *)sw_list_item(list, (list)->next, offsetof(type, field)))
#define SW_LIST_POP(list, type, field)                                                             \
    ((type *)sw_list_item(NULL, sw_list_pop(list), offsetof(type, field)))

/* The body may remove `item`, but no other. */
#define SW_FOR_EACH(type, item, field, list)                                                       \
    for (type *item = SW_LIST_FIRST(list, type, field), *item##_next;                              \
         item &&                                                                                   \
         (item##_next = sw_list_item(list, item->field.next, offsetof(type, field)), true);        \
         item = item##_next)

static inline void sw_list_init(sw_list_t *list)
{
    list->prev = list->next = list;
}

static inline bool sw_list_empty(const sw_list_t *list)
{
    return list->next == list;
}

static inline bool sw_list_linked(const sw_list_t *node)
{
    return node->next != node;
}

static inline void sw_list_insert_after(sw_list_t *position, sw_list_t *node)
{
    node->prev = position;
    node->next = position->next;
    position->next->prev = node;
    position->next = node;
}

static inline void sw_list_append(sw_list_t *list, sw_list_t *node)
{
    sw_list_insert_after(list->prev, node);
}

/* Leaves `other` empty. */
static inline void sw_list_append_all(sw_list_t *list, sw_list_t *other)
{
    if (sw_list_empty(other))
        return;
    other->next->prev = list->prev;
    other->prev->next = list;
    list->prev->next = other->next;
    list->prev = other->prev;
    sw_list_init(other);
}

/* Harmless on a node that is in no list. */
static inline void sw_list_remove(sw_list_t *node)
{
    node->prev->next = node->next;
    node->next->prev = node->prev;
    sw_list_init(node);
}

static inline void sw_list_move_to_end(sw_list_t *list, sw_list_t *node)
{
    sw_list_remove(node);
    sw_list_append(list, node);
}

/* Take out the first node; NULL if there is none. */
static inline sw_list_t *sw_list_pop(sw_list_t *list)
{
    sw_list_t *node = list->next;
    if (node == list)
        return NULL;
    list->next = node->next;
    node->next->prev = list;
    sw_list_init(node);
    return node;
}
