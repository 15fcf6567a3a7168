/* Both ends of the handshake, over loopback connections to listeners of this process. The input
 * plays the other end, and must be let in exactly when it has the key and spoils nothing. */
#include "link/tcp/acceptor.h"
#include "link/tcp/interface.h"
#include "link/tcp/tcp.h"

#include "base/system.h"
#include "fuzz.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <unistd.h>

typedef enum source {
    COMPUTED,  /* from the challenge, with the key that the plan gives */
    REPLAYED,  /* right for an earlier connection */
    REFLECTED, /* what the library has just sent */
    INVENTED,
    SOURCE_COUNT
} source_t;

/* The input starts with this, and the rest is sent after the last message. Masks are XORed in. */
typedef struct plan {
    uint8_t library_dials, source;
    uint8_t piece;   /* bytes in each write; 0 for all */
    uint8_t omitted; /* from the end of the last message */
    uint8_t key_mask[16];
    uint8_t greeting_mask[sizeof(sw_greeting_t)]; /* before the proof is computed */
    uint8_t wire_mask[sizeof(sw_response_t)];     /* after */
} plan_t;

/* Whichever end listens has `listener`, whose key no input can know. */
static sw_address_t listener, dialer = {.id = 2};
static sw_endpoint_t listening, dialling;

static int own_listener;
static sw_inet_t own_inet;
static struct {
    int count;
    uint64_t id;
} admitted;

static sw_link_t *turn_away(const sw_transport_t *transport, const sw_address_t *sender)
{
    CHECK(transport == &sw_tcp_transport);
    admitted.count++;
    admitted.id = sender->id;
    return NULL;
}

static const sw_link_t *turn_away_socket(uint64_t sender_id, int socket)
{
    (void)socket;
    return turn_away(&sw_tcp_transport, &(sw_address_t){.id = sender_id});
}

static void open_endpoint(sw_endpoint_t *endpoint, sw_address_t address)
{
    static const sw_settings_t settings = {.host_timeout = 10 * PATIENCE};
    *endpoint = (sw_endpoint_t){.settings = &settings,
                                .link_to = turn_away,
                                .accepted_for_proxy = turn_away_socket,
                                .contact.address = address};
    CHECK(sw_poller_open(&endpoint->poller) == SW_OK);
    CHECK(sw_poller_open_traffic(&endpoint->poller) == SW_OK);
}

static void set_up(void)
{
    CHECK(sw_random(listener.key, sizeof listener.key) == SW_OK);
    listener.id = 1;
    sw_inet_t loopback = sw_inet_loopback();
    open_endpoint(&listening, listener);
    open_endpoint(&dialling, dialer);
    sw_tcp_open(&listening);
    sw_listener_t place = sw_inet_listener(&loopback, SW_REACH_LOOPBACK);
    CHECK(sw_tcp_listen(&place) == SW_OK);
    struct sockaddr_storage storage;
    struct sockaddr *address = (struct sockaddr *)&storage;
    socklen_t size = sw_inet_to_socket(&loopback, &storage);
    CHECK((own_listener = socket(loopback.family, SOCK_STREAM, 0)) >= 0);
    CHECK(bind(own_listener, address, size) == 0 && listen(own_listener, 1) == 0 &&
          getsockname(own_listener, address, &size) == 0);
    own_inet = sw_inet_from_socket(address);
}

/* ---- Our end of a connection. It blocks, so libFuzzer's alarm can interrupt a call. ---- */

static int64_t deadline;

static void let_library_run(void)
{
    CHECK(sw_now() < deadline);
    sw_poller_poll_traffic(&dialling.poller);
    if (sw_poller_poll_traffic(&listening.poller))
        sw_tcp_accept();
}

/* Closing resets it, so that millions of runs leave no port in TIME_WAIT. */
static int prepare(int fd)
{
    CHECK(fd >= 0);
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return fd;
}

static void say(int fd, const void *bytes, size_t size, size_t piece)
{
    for (input_t left = {bytes, size}; left.size > 0; let_library_run()) {
        input_t part = take(&left, piece ? piece : size);
        if (TEMP_FAILURE_RETRY(send(fd, part.data, part.size, MSG_NOSIGNAL)) < 0)
            return;
    }
}

/* False if the library hangs up instead. */
static bool hear(int fd, void *bytes, size_t size)
{
    ssize_t got;
    while ((got = recv(fd, bytes, size, MSG_DONTWAIT)) < 0 && errno == EAGAIN)
        let_library_run();
    if (got <= 0)
        return false;
    CHECK((size_t)got == size);
    CHECK(!memmem(bytes, size, &listener.key[0], 8) && !memmem(bytes, size, &listener.key[1], 8));
    return true;
}

/* True if it changes nothing. */
static bool apply(void *bytes, const uint8_t *mask, size_t size)
{
    uint8_t changes = 0;
    for (size_t i = 0; i < size; i++) {
        ((uint8_t *)bytes)[i] ^= mask[i];
        changes |= mask[i];
    }
    return changes == 0;
}

/* Leaves the nonce as the plan gives it. False if the magic, the purpose or the version is spoilt.
 */
static bool greet(const plan_t *plan, uint64_t id, sw_greeting_t *greeting)
{
    *greeting = (sw_greeting_t){.magic = "stagewire", .protocol = SW_PROTOCOL, .id = id};
    apply(greeting, plan->greeting_mask, sizeof *greeting);
    return strncmp(greeting->magic, "stagewire", sizeof greeting->magic) == 0 &&
           greeting->protocol == SW_PROTOCOL && greeting->purpose <= SW_FOR_PROXY;
}

/* ---- The library listens ---- */

static void test_listener(const plan_t *plan, input_t rest)
{
    static sw_response_t earlier;
    struct sockaddr_storage address;
    sw_inet_t inet = sw_inet_of(&listening.contact.listener);
    socklen_t size = sw_inet_to_socket(&inet, &address);
    int fd = prepare(socket(inet.family, SOCK_STREAM, 0));
    CHECK(TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&address, size)) == 0);
    sw_greeting_t challenge;
    CHECK(hear(fd, &challenge, sizeof challenge));

    sw_response_t computed, response = {0};
    sw_proof_t welcome;
    sw_address_t guess = listener;
    bool honest = apply(guess.key, plan->key_mask, sizeof guess.key);
    honest &= greet(plan, dialer.id, &computed.greeting);
    CHECK(sw_handshake_respond(&guess, &challenge, &computed, &welcome));
    source_t source = plan->source % SOURCE_COUNT;
    if (source == REFLECTED)
        response.greeting = challenge;
    else if (source != INVENTED)
        response = source == COMPUTED ? computed : earlier;
    earlier = honest ? computed : earlier;
    honest &= apply(&response, plan->wire_mask, sizeof response);
    size_t omitted = plan->omitted % sizeof response;

    admitted.count = 0;
    say(fd, &response, sizeof response - omitted, plan->piece);
    if (!omitted) {
        say(fd, rest.data, rest.size, 0);
        CHECK(!hear(fd, &welcome, sizeof welcome)); /* no word for one that is not taken in */
    }
    close(fd);
    while (sw_tcp_accept() == SW_PENDING)
        let_library_run();
    CHECK(admitted.count == (honest && source == COMPUTED && !omitted));
    CHECK(!admitted.count || admitted.id == response.greeting.id);
}

/* ---- The library dials ---- */

static bool is_shaking_hands(const sw_link_t *link)
{
    return sw_tcp(link)->state == SW_TCP_SHAKING_HANDS;
}

/* True if that was the welcome that the library should take. */
static bool send_welcome(int fd, const plan_t *plan, const sw_greeting_t *challenge,
                         sw_response_t response)
{
    static sw_proof_t earlier;
    sw_proof_t right, computed, welcome = {{0}}, theirs = response.proof;
    CHECK(sw_handshake_verify(&listener, challenge, &response, &right));
    sw_address_t guess = listener;
    bool honest = apply(guess.key, plan->key_mask, sizeof guess.key);
    CHECK(sw_handshake_respond(&guess, challenge, &response, &computed));
    source_t source = plan->source % SOURCE_COUNT;
    if (source != INVENTED)
        welcome = source == COMPUTED ? computed : source == REPLAYED ? earlier : theirs;
    earlier = right;
    honest &= apply(&welcome, plan->wire_mask, sizeof welcome);
    say(fd, &welcome, sizeof welcome - plan->omitted % sizeof welcome, plan->piece);
    return honest && source == COMPUTED && plan->omitted % sizeof welcome == 0;
}

static void test_dialer(const plan_t *plan, input_t rest)
{
    sw_tcp_t tcp = {.link = {.endpoint = &dialling,
                             .address = listener,
                             .listener = sw_inet_listener(&own_inet, SW_REACH_LOOPBACK),
                             .in_socket = -1}};
    sw_link_t *link = &tcp.link;
    sw_tcp_transport.init_link(link);
    CHECK(sw_tcp_dial(link) == SW_OK);
    int fd = prepare(TEMP_FAILURE_RETRY(accept(own_listener, NULL, NULL)));
    sw_greeting_t challenge;
    bool sound = greet(plan, listener.id, &challenge) && challenge.id == listener.id;
    say(fd, &challenge, sizeof challenge, plan->piece);
    sw_response_t response;
    CHECK(hear(fd, &response, sizeof response) == sound);
    bool honest = sound && send_welcome(fd, plan, &challenge, response);

    while (is_shaking_hands(link) && plan->omitted % sizeof(sw_proof_t) == 0)
        let_library_run();
    CHECK((tcp.state == SW_TCP_OPEN) == honest);
    CHECK(sw_tcp_transport.write(link, &(sw_frame_t){.head = "frame", .head_size = 5}) == honest);
    if (honest && rest.size > 0) {
        say(fd, rest.data, rest.size, 0);
        while (!link->end)
            let_library_run();
    }
    close(fd);
    while (is_shaking_hands(link))
        let_library_run();
    CHECK(honest || tcp.state != SW_TCP_OPEN);
    sw_tcp_transport.close_link(link);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!listener.id)
        set_up();
    deadline = sw_now() + PATIENCE;
    input_t input = {data, size};
    plan_t plan;
    take_into(&input, &plan, sizeof plan);
    if (plan.library_dials & 1)
        test_dialer(&plan, input);
    else
        test_listener(&plan, input);
    return 0;
}

void make_seeds(void)
{
    for (int dials = 0; dials < 2; dials++) {
        for (int source = 0; source < SOURCE_COUNT; source++)
            add_seed(&(plan_t){.library_dials = dials, .source = source}, sizeof(plan_t));
        /* One wrong bit in each byte of an honest plan, and one byte too many. */
        for (size_t at = offsetof(plan_t, piece); at <= sizeof(plan_t); at++) {
            uint8_t bytes[sizeof(plan_t) + 1] = {dials};
            bytes[at] = 1;
            add_seed(bytes, at + 1);
        }
    }
}
