/* How the two ends of a TCP connection prove that they know the listener's key, without sending it.
 *
 *   listener  challenge  a nonce
 *   dialer    response   a nonce, and a keyed hash of both messages
 *   listener  welcome    another keyed hash of them
 *
 * All three have fixed sizes, so nothing is parsed or allocated for an unknown caller. */
#pragma once

#include "link/address.h"
#include "stagewire.h"

#include <stdbool.h>

/* What the dialer will send. */
typedef enum sw_purpose { SW_FOR_LINK, SW_FOR_PROXY } sw_purpose_t;

typedef struct sw_greeting {
    char magic[10];
    uint16_t purpose;
    uint32_t protocol;
    uint64_t id; /* its sender's */
    uint64_t nonce[2];
} sw_greeting_t;

typedef struct sw_proof {
    uint64_t words[2];
} sw_proof_t;

typedef struct sw_response {
    sw_greeting_t greeting;
    sw_proof_t proof;
} sw_response_t;

/* A challenge, or the start of a response. */
sw_status_t sw_handshake_greet(uint64_t own_id, sw_greeting_t *greeting_out);

/* The dialer's step. `response` holds its greeting already. False if the challenge is not from
 * `listener`. */
bool sw_handshake_respond(const sw_address_t *listener, const sw_greeting_t *challenge,
                          sw_response_t *response, sw_proof_t *expected_welcome_out);
/* The listener's step. False if the dialer does not know the key, or speaks another version. */
bool sw_handshake_verify(const sw_address_t *listener, const sw_greeting_t *challenge,
                         const sw_response_t *response, sw_proof_t *welcome_out);

/* Takes the same time wherever they differ. */
static inline bool sw_proof_equals(const sw_proof_t *a, const sw_proof_t *b)
{
    return ((a->words[0] ^ b->words[0]) | (a->words[1] ^ b->words[1])) == 0;
}
