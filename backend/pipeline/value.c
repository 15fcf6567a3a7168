#include "pipeline/value.h"

#include "base/layout.h"

#include <string.h>

enum { WORD = sizeof(uint64_t), PREFIX_WORDS = 2 };

typedef struct kind_word {
    uint8_t kind, dtype, memory, ndim;
    uint32_t unused;
} kind_word_t;

typedef struct received {
    sw_value_t value; /* first, so that the caller's pointer is ours */
    void *bytes;
    sw_item_t items[];
} received_t;

static bool is_container(sw_kind_t kind)
{
    return kind == SW_KIND_LIST || kind == SW_KIND_TUPLE || kind == SW_KIND_DICT ||
           kind == SW_KIND_OBJECT;
}

/* How many values a container holds directly. A length is cut to `most`, so it cannot overflow. */
static size_t count_children(const sw_item_t *item, size_t most)
{
    if (item->kind == SW_KIND_OBJECT)
        return 2;
    size_t length = item->length > most ? most : item->length;
    return item->kind == SW_KIND_DICT ? 2 * length : length;
}

static size_t words_for(size_t bytes)
{
    return (bytes + WORD - 1) / WORD;
}

/* The words that follow the kind's and mirror the start of the item's union. */
static size_t plain_words(sw_kind_t kind)
{
    if (kind == SW_KIND_NONE || kind == SW_KIND_TENSOR || sw_kind_has_bytes(kind))
        return 0;
    return kind == SW_KIND_COMPLEX ? 2 : 1;
}

/* ---- Checking ---- */

/* Whether the containers' lengths account for exactly these items. */
static sw_status_t check_structure(const sw_value_t *value)
{
    size_t expected[SW_MAX_VALUE_DEPTH + 1] = {1}, depth = 0;
    for (size_t i = 0; i < value->count; i++) {
        const sw_item_t *item = &value->items[i];
        if (expected[depth]-- == 0)
            return SW_FAIL(SW_ERR_INVALID, "the value ends before item %zu of %zu", i,
                           value->count);
        if (is_container(item->kind)) {
            if (depth == SW_MAX_VALUE_DEPTH)
                return SW_FAIL(SW_ERR_INVALID, "the value is nested more than %d deep",
                               SW_MAX_VALUE_DEPTH);
            expected[++depth] = count_children(item, value->count);
        }
        while (depth > 0 && expected[depth] == 0)
            depth--;
    }
    if (expected[depth] > 0)
        return SW_FAIL(SW_ERR_INVALID, "the value needs more than its %zu item(s)", value->count);
    return SW_OK;
}

static sw_status_t measure_item(const sw_item_t *item, size_t *words, size_t *text_size)
{
    if ((unsigned)item->kind > SW_KIND_OBJECT)
        return SW_FAIL(SW_ERR_INVALID, "its kind is %d, which is no sw_kind_t", (int)item->kind);
    *words += 1 + plain_words(item->kind);
    if (item->kind == SW_KIND_TENSOR) {
        SW_TRY(sw_layout_of(&item->tensor, &(sw_layout_t){0}));
        *words += (size_t)item->tensor.ndim;
    } else if (sw_kind_has_bytes(item->kind)) {
        if (item->bytes.size > SW_MAX_VALUE_BYTES - *text_size)
            return SW_FAIL(SW_ERR_INVALID,
                           "strings and bytes may total 1 GiB; send more as a tensor");
        if (item->bytes.size > 0)
            SW_REQUIRE(item->bytes.data);
        *text_size += item->bytes.size;
        *words += 1 + words_for(item->bytes.size);
    }
    return SW_OK;
}

static sw_status_t measure(const sw_value_t *value, size_t *words_out)
{
    if (value->count > SW_MAX_VALUE_ITEMS)
        return SW_FAIL(SW_ERR_INVALID, "the value has more than %d items", SW_MAX_VALUE_ITEMS);
    SW_REQUIRE(value->items);
    *words_out = PREFIX_WORDS;
    for (size_t i = 0, text_size = 0; i < value->count; i++) {
        sw_status_t status = measure_item(&value->items[i], words_out, &text_size);
        if (status != SW_OK)
            return SW_FAIL(status, "item %zu of the value: %s", i, sw_last_error());
    }
    return check_structure(value);
}

/* ---- Encoding ---- */

/* Pads with zeros. */
static uint64_t *put(uint64_t *at, const void *bytes, size_t size)
{
    if (size == 0)
        return at;
    at[words_for(size) - 1] = 0;
    memcpy(at, bytes, size);
    return at + words_for(size);
}

static uint64_t *put_item(uint64_t *at, const sw_item_t *item)
{
    kind_word_t word = {.kind = (uint8_t)item->kind};
    if (item->kind == SW_KIND_TENSOR) {
        const sw_tensor_t *tensor = &item->tensor;
        word = (kind_word_t){word.kind, (uint8_t)tensor->dtype, (uint8_t)tensor->memory,
                             (uint8_t)tensor->ndim, 0};
        return put(put(at, &word, WORD), tensor->shape, (size_t)tensor->ndim * WORD);
    }
    at = put(at, &word, WORD);
    if (!sw_kind_has_bytes(item->kind))
        return put(at, item->real, plain_words(item->kind) * WORD);
    *at = item->bytes.size;
    return put(at + 1, item->bytes.data, item->bytes.size);
}

sw_status_t sw_value_encode(const sw_value_t *value, int64_t first_tag, void **bytes_out,
                            size_t *size_out)
{
    size_t count;
    SW_TRY(measure(value, &count));
    uint64_t *words = sw_buffer_new(count * WORD);
    if (!words)
        return SW_FAIL_MEMORY();
    words[0] = (uint64_t)first_tag;
    words[1] = value->count;
    uint64_t *at = words + PREFIX_WORDS;
    for (size_t i = 0; i < value->count; i++)
        at = put_item(at, &value->items[i]);
    *bytes_out = words;
    *size_out = count * WORD;
    return SW_OK;
}

/* ---- Decoding ---- */

typedef struct reader {
    const uint64_t *at, *end;
} reader_t;

/* NULL if there are not that many left. */
static const uint64_t *take(reader_t *reader, size_t words)
{
    if (words > (size_t)(reader->end - reader->at))
        return NULL;
    reader->at += words;
    return reader->at - words;
}

static bool take_tensor(reader_t *reader, kind_word_t word, sw_tensor_t *tensor)
{
    const int64_t *shape = (const int64_t *)take(reader, word.ndim);
    if (!shape || word.memory > SW_MEMORY_CUDA ||
        sw_layout_init(&(sw_layout_t){0}, word.dtype, word.ndim, shape) != SW_OK)
        return false;
    *tensor = (sw_tensor_t){.shape = shape,
                            .ndim = word.ndim,
                            .dtype = (sw_dtype_t)word.dtype,
                            .memory = (sw_memory_t)word.memory};
    return true;
}

static bool take_item(reader_t *reader, sw_item_t *item)
{
    kind_word_t word;
    const uint64_t *words = take(reader, 1);
    if (!words)
        return false;
    memcpy(&word, words, WORD);
    if (word.kind > SW_KIND_OBJECT)
        return false;
    item->kind = (sw_kind_t)word.kind;
    if (item->kind == SW_KIND_TENSOR)
        return take_tensor(reader, word, &item->tensor);
    if (!(words = take(reader, sw_kind_has_bytes(item->kind) ? 1 : plain_words(item->kind))))
        return false;
    if (!sw_kind_has_bytes(item->kind)) {
        memcpy(item->real, words, plain_words(item->kind) * WORD);
        return true;
    }
    item->bytes.size = *words;
    return *words <= SW_MAX_VALUE_BYTES &&
           (item->bytes.data = (const char *)take(reader, words_for(*words)));
}

sw_status_t sw_value_decode(void *bytes, size_t size, sw_value_t **value_out,
                            int64_t *first_tag_out)
{
    reader_t reader = {bytes, (const uint64_t *)bytes + size / WORD};
    const uint64_t *prefix = take(&reader, PREFIX_WORDS);
    if (!prefix || prefix[1] > SW_MAX_VALUE_ITEMS || prefix[1] > size / WORD)
        return SW_FAIL(SW_ERR_INVALID, "its encoding is malformed");
    received_t *received = sw_buffer_new(sizeof *received + prefix[1] * sizeof *received->items);
    if (!received)
        return SW_FAIL_MEMORY();
    received->value = (sw_value_t){received->items, prefix[1]};
    received->bytes = bytes;
    bool sound = true;
    for (size_t i = 0; sound && i < received->value.count; i++)
        sound = take_item(&reader, &received->items[i]);
    if (!sound || reader.at != reader.end || check_structure(&received->value) != SW_OK) {
        sw_buffer_free(received);
        return SW_FAIL(SW_ERR_INVALID, "its encoding is malformed");
    }
    *value_out = &received->value;
    *first_tag_out = (int64_t)prefix[0];
    return SW_OK;
}

void sw_value_free(sw_value_t *value)
{
    if (value)
        sw_buffer_free(((received_t *)value)->bytes);
    sw_buffer_free(value);
}
