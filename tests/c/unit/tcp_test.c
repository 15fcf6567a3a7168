/* The TCP link's sums, between two links whose bytes the test carries, cuts up and damages. */
#include "base/list.h"
#include "base/system.h"
#include "link/tcp/tcp.h"
#include "unit.h"

#include <stdlib.h>
#include <string.h>

#include <sys/socket.h>
#include <unistd.h>

enum { SLICE = 512 << 10, LONGEST = 2 * SLICE + 77, FRAMES = 4 };
static const sw_transport_t *const tcp = &sw_tcp_transport;
static char payload[LONGEST];

/* Two links, and our ends of their sockets. */
typedef struct cable {
    sw_endpoint_t endpoint;
    sw_tcp_t writer, reader;
    int from_writer, to_writer, to_reader;
} cable_t;

static int plug(int *theirs)
{
    int ends[2];
    assert(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    *theirs = sw_fd_own(ends[0]);
    return ends[1];
}

static void lay(cable_t *cable)
{
    *cable = (cable_t){.endpoint.poller.traffic = -1};
    sw_link_t link = {.endpoint = &cable->endpoint, .in_socket = -1};
    cable->writer = cable->reader = (sw_tcp_t){.link = link, .out_socket = -1};
    cable->writer.state = SW_TCP_OPEN;
    cable->from_writer = plug(&cable->writer.out_socket);
    cable->to_writer = plug(&cable->writer.link.in_socket);
    cable->to_reader = plug(&cable->reader.link.in_socket);
    cable->reader.buffer = malloc((size_t)2 * SW_LINK_MAX_FRAME);
    cable->writer.buffer = malloc((size_t)2 * SW_LINK_MAX_FRAME);
    assert(cable->reader.buffer && cable->writer.buffer);
}

static void cut(cable_t *cable)
{
    tcp->close_link(&cable->writer.link);
    tcp->close_link(&cable->reader.link);
    close(cable->from_writer);
    close(cable->to_writer);
    close(cable->to_reader);
}

/* ---- Writing ---- */

/* Each frame's head is its number. The odd ones are bulk. */
static struct {
    char bytes[3 * LONGEST];
    size_t size, ends[FRAMES], payloads[FRAMES];
} stream;

/* Takes a little at a time, so that writes stop anywhere. */
static bool drain(const cable_t *cable)
{
    ssize_t got = read(cable->from_writer, stream.bytes + stream.size, 1 + draw(100000));
    stream.size += got > 0 ? (size_t)got : 0;
    return got > 0;
}

static void write_stream(size_t inline_size, size_t bulk_size, bool give_back)
{
    static char lent[LONGEST];
    cable_t cable;
    lay(&cable);
    setsockopt(cable.writer.out_socket, SOL_SOCKET, SO_SNDBUF, &(int){1 << (12 + draw(10))},
               sizeof(int));
    sw_link_t *link = &cable.writer.link;
    stream.size = 0;
    for (size_t i = 0; i < FRAMES; i++) {
        size_t size = stream.payloads[i] = i % 2 ? bulk_size : inline_size;
        cable.writer.writable = true;
        assert(tcp->write(link, &(sw_frame_t){&i, sizeof i, memcpy(lent, payload, size), size,
                                              i % 2 ? SW_LINK_BULK : 0}));
        if (give_back && link->unwritten) {
            tcp->give_back(link);
            memset(lent, 0, size);
        }
        while (drain(&cable) || link->unwritten) {
            cable.writer.writable = true;
            if (link->unwritten)
                assert(tcp->flush(link) <= SLICE + 64 || give_back);
        }
        stream.ends[i] = stream.size;
    }
    cut(&cable);
}

/* ---- Reading ---- */

typedef struct reading {
    bool discards;
    size_t whole; /* frames that the link has let us use */
    size_t left;  /* of a bulk payload */
} reading_t;

static void read_some(sw_link_t *link, reading_t *reading)
{
    static char placed[LONGEST];
    size_t size = stream.payloads[reading->whole];
    if (reading->left) {
        char *to = reading->discards ? NULL : placed + size - reading->left;
        size_t taken = tcp->read_bulk(link, to, reading->left);
        assert(taken <= reading->left && taken <= SLICE + 1);
        reading->left -= taken;
        reading->whole += reading->left == 0;
        assert(reading->left || !to || memcmp(placed, payload, size) == 0);
        return;
    }
    size_t length, inline_size = reading->whole % 2 ? 0 : size;
    const char *frame = tcp->peek(link, &length);
    if (!frame)
        return;
    assert(length == sizeof(size_t) + inline_size);
    assert(memcmp(frame, &reading->whole, sizeof(size_t)) == 0);
    assert(memcmp(frame + sizeof(size_t), payload, inline_size) == 0);
    tcp->release(link, length);
    memset(placed, 0, size);
    reading->left = size - inline_size;
    reading->whole += reading->left == 0;
}

/* Gives the reader the stream in steps of up to `step` bytes. Returns how many frames it took. */
static size_t deliver(cable_t *cable, uint32_t step, bool discards)
{
    sw_link_t *link = &cable->reader.link;
    reading_t reading = {discards, 0, 0};
    for (size_t at = 0; at < stream.size && !link->end;) {
        size_t size = 1 + draw(step);
        ssize_t sent = write(cable->to_reader, stream.bytes + at, SW_MIN(size, stream.size - at));
        assert(sent > 0);
        at += (size_t)sent;
        cable->reader.readable = true;
        /* This ends only if the link admits it when it has nothing to give. */
        while (!link->end && reading.whole < FRAMES &&
               (reading.left ? tcp->has_bulk(link) : tcp->has_frame(link, false)))
            read_some(link, &reading);
    }
    if (link->end)
        read_some(link, &reading);
    return reading.whole;
}

static void expect_whole(uint32_t step, bool discards)
{
    cable_t cable;
    lay(&cable);
    assert(deliver(&cable, step, discards) == FRAMES && !cable.reader.link.end);
    cut(&cable);
}

static void expect_damage_at(size_t at, uint32_t step, bool discards)
{
    size_t before = 0;
    while (stream.ends[before] <= at)
        before++;
    cable_t cable;
    lay(&cable);
    assert(deliver(&cable, step, discards) == before);
    assert(cable.reader.link.end && strstr(cable.reader.link.end, "arrived damaged"));
    cut(&cable);
}

/* ---- The tests ---- */

static void carries_frames_however_they_are_cut(void)
{
    const size_t sizes[] = {1, 2, 5, 300, 20000, SLICE - 1, SLICE, SLICE + 1, SLICE + 2, LONGEST};
    for (size_t i = 0; i < 4 * sizeof sizes / sizeof *sizes; i++) {
        write_stream(sizes[i / 4] % (128 << 10), sizes[i / 4], i & 1);
        expect_whole(sizes[i / 4] < 1000 ? 1 : 100000, i & 2);
    }
}

static void notices_any_wrong_bit(void)
{
    write_stream(9, 21, false);
    for (size_t bit = 0; bit < 8 * stream.size; bit++) {
        ((uint8_t *)stream.bytes)[bit / 8] ^= 1 << bit % 8;
        expect_damage_at(bit / 8, bit & 1 ? 1 : 1000, bit & 2);
        ((uint8_t *)stream.bytes)[bit / 8] ^= 1 << bit % 8;
    }
}

static void notices_damage_in_each_slice_of_a_long_payload(void)
{
    write_stream(100000, LONGEST, false);
    for (size_t at = 50000; at < stream.size; at += SLICE / 2) {
        stream.bytes[at] ^= 1;
        expect_damage_at(at, 100000, draw(2));
        stream.bytes[at] ^= 1;
    }
}

static void notices_frames_that_come_twice(void)
{
    write_stream(9, 21, false);
    memcpy(stream.bytes + stream.ends[1], stream.bytes, stream.ends[1]);
    expect_damage_at(stream.ends[1], 1000, false);
}

/* Whichever of its sockets the writer looks at first. */
static void tells_the_writer(void)
{
    write_stream(9, 21, false);
    stream.bytes[0] ^= 1;
    for (int first = 0; first < 3; first++) {
        cable_t cable;
        lay(&cable);
        deliver(&cable, 1000, false);
        char notice[8];
        assert(read(cable.to_reader, notice, sizeof notice) == 1);
        assert(write(cable.from_writer, notice, 1) == 1);
        shutdown(cable.from_writer, SHUT_RDWR);
        shutdown(cable.to_writer, SHUT_RDWR);
        sw_link_t *link = &cable.writer.link;
        cable.writer.readable = cable.writer.writable = true;
        if (first == 0)
            sw_tcp_dial_advance(link);
        else if (first == 1)
            assert(!tcp->peek(link, &(size_t){0}));
        else
            assert(!tcp->write(link, &(sw_frame_t){.head = "head", .head_size = 4}));
        assert(link->end && strstr(link->end, "was sent bytes that arrived damaged"));
        cut(&cable);
    }
}

/* Whether the dialer would go on to send frames, with a bit changed on its way. */
static bool shakes_hands(size_t wrong_bit)
{
    const sw_address_t listener = {1, {2, 3}};
    struct {
        sw_greeting_t challenge;
        sw_response_t response;
        sw_proof_t welcome;
    } sent = {0}, heard;
    sw_proof_t expected;
    assert(sw_handshake_greet(listener.id, &sent.challenge) == SW_OK);
    assert(sw_handshake_greet(4, &sent.response.greeting) == SW_OK);
    for (int message = 0; message < 3; message++) {
        heard = sent;
        if (wrong_bit < 8 * sizeof heard)
            ((uint8_t *)&heard)[wrong_bit / 8] ^= 1 << wrong_bit % 8;
        if (message == 0 &&
            !sw_handshake_respond(&listener, &heard.challenge, &sent.response, &expected))
            return false;
        if (message == 1 &&
            !sw_handshake_verify(&listener, &sent.challenge, &heard.response, &sent.welcome))
            return false;
    }
    return sw_proof_equals(&heard.welcome, &expected);
}

static void notices_any_wrong_bit_of_the_handshake(void)
{
    size_t bits = 8 * (sizeof(sw_greeting_t) + sizeof(sw_response_t) + sizeof(sw_proof_t));
    for (size_t bit = 0; bit <= bits; bit++)
        assert(shakes_hands(bit) == (bit == bits));
}

int main(void)
{
    for (size_t i = 0; i < sizeof payload; i++)
        payload[i] = (char)draw(256);
    carries_frames_however_they_are_cut();
    notices_any_wrong_bit();
    notices_damage_in_each_slice_of_a_long_payload();
    notices_frames_that_come_twice();
    tells_the_writer();
    notices_any_wrong_bit_of_the_handshake();
    return 0;
}
