#include "link/tcp/handshake.h"

#include "base/siphash.h"
#include "base/system.h"

#include <string.h>

#define MAGIC "stagewire"

typedef enum role { DIALER = 0, LISTENER = 2 } role_t;

static sw_proof_t prove(const uint64_t key[2], role_t role, const sw_greeting_t *challenge,
                        const sw_greeting_t *answer)
{
    struct {
        uint64_t label;
        sw_greeting_t challenge, answer;
    } transcript = {role, *challenge, *answer};
    sw_proof_t proof;
    for (int i = 0; i < 2; i++, transcript.label++)
        proof.words[i] = sw_siphash(key, &transcript, sizeof transcript);
    return proof;
}

static bool speaks_our_protocol(const sw_greeting_t *greeting)
{
    return memcmp(greeting->magic, MAGIC, sizeof MAGIC) == 0 && greeting->protocol == SW_PROTOCOL &&
           greeting->purpose <= SW_FOR_PROXY;
}

sw_status_t sw_handshake_greet(uint64_t own_id, sw_greeting_t *greeting_out)
{
    *greeting_out = (sw_greeting_t){.magic = MAGIC, .protocol = SW_PROTOCOL, .id = own_id};
    return sw_random(greeting_out->nonce, sizeof greeting_out->nonce);
}

bool sw_handshake_respond(const sw_address_t *listener, const sw_greeting_t *challenge,
                          sw_response_t *response, sw_proof_t *expected_welcome_out)
{
    if (!speaks_our_protocol(challenge) || challenge->id != listener->id)
        return false;
    response->proof = prove(listener->key, DIALER, challenge, &response->greeting);
    *expected_welcome_out = prove(listener->key, LISTENER, challenge, &response->greeting);
    return true;
}

bool sw_handshake_verify(const sw_address_t *listener, const sw_greeting_t *challenge,
                         const sw_response_t *response, sw_proof_t *welcome_out)
{
    sw_proof_t expected = prove(listener->key, DIALER, challenge, &response->greeting);
    if (!sw_proof_equals(&expected, &response->proof) || !speaks_our_protocol(&response->greeting))
        return false;
    *welcome_out = prove(listener->key, LISTENER, challenge, &response->greeting);
    return true;
}
