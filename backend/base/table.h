/* An intrusive hash table with two-word keys. A zeroed table is empty; inserting cannot fail. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct sw_entry {
    struct sw_entry *next;
    uint64_t key[2];
} sw_entry_t;

typedef struct sw_table {
    sw_entry_t **buckets; /* NULL while the one built-in bucket serves */
    sw_entry_t *first_bucket;
    size_t mask, count;
} sw_table_t;

sw_entry_t *sw_table_find(sw_table_t *table, uint64_t key0, uint64_t key1);
/* The caller owns `entry` and keeps it alive until it is removed. */
void sw_table_insert(sw_table_t *table, sw_entry_t *entry, uint64_t key0, uint64_t key1);
/* Harmless on an entry that is not in the table. */
void sw_table_remove(sw_table_t *table, sw_entry_t *entry);
/* Frees the buckets, not the entries, and leaves the table empty. */
void sw_table_clear(sw_table_t *table);
