#include "engine/card.h"

#include "device/nccl.h"
#include "engine/progress.h"
#include "link/interface.h"

#include <unistd.h>

static void describe_listener(sw_card_t *card)
{
    card->reach = (uint8_t)sw_engine.network.reach;
    card->inet = sw_engine.network.inet;
    card->has_nccl = card->reach != SW_REACH_NONE && !sw_engine.why_no_nccl;
}

sw_card_t sw_card_make(uint64_t group_id, int group_size)
{
    sw_card_t card = {.protocol = SW_PROTOCOL,
                      .version = SW_VERSION,
                      .group_id = group_id,
                      .host = sw_engine.host,
                      .address = sw_engine.endpoint.address,
                      .send_budget = sw_engine.settings.send_budget,
                      .group_size = group_size,
                      .tcp_only = sw_engine.settings.tcp_only};
    gethostname(card.host_name, sizeof card.host_name - 1);
    sw_engine_lock();
    describe_listener(&card);
    sw_engine_leave(SW_OK);
    return card;
}

/* Leaves none if a later step should decide. */
static sw_status_t choose_address(const sw_listen_order_t *order, const char *rendezvous_host,
                                  sw_inet_t *inet_out)
{
    if (order->reach == SW_REACH_LOOPBACK) {
        *inet_out = sw_inet_loopback();
        return SW_OK;
    }
    bool last = order->step == SW_LISTEN_TOWARD_MEMBER;
    sw_inet_t routed =
        last ? sw_interface_toward(&order->member) : sw_interface_toward_name(rendezvous_host);
    if (!last && !routed.family && !sw_engine.settings.interfaces[0])
        return SW_OK;
    return sw_interface_choose(&sw_engine.settings, &routed, inet_out);
}

static sw_status_t listen_on(sw_reach_t reach, const sw_inet_t *inet, const char *why_no_nccl)
{
    /* Decided once, since peers keep the answer. */
    if (sw_engine.network.reach == SW_REACH_NONE)
        sw_engine.why_no_nccl = why_no_nccl;
    return sw_network_listen(&sw_engine.network, reach, inet);
}

sw_status_t sw_card_listen(sw_card_t *card, const sw_listen_order_t *order,
                           const char *rendezvous_host)
{
    sw_inet_t inet = {0};
    sw_status_t status = choose_address(order, rendezvous_host, &inet);
    const char *why_no_nccl =
        sw_engine.settings.nccl == SW_CHOICE_OFF ? "STAGEWIRE_NCCL is 0" : sw_nccl_load();
    sw_engine_lock();
    if (status == SW_OK && inet.family)
        status = listen_on((sw_reach_t)order->reach, &inet, why_no_nccl);
    describe_listener(card);
    card->step = status == SW_OK ? order->step : SW_LISTEN_FAILED;
    return sw_engine_leave(status);
}

const char *sw_card_why_tcp(const sw_card_t *a, const sw_card_t *b)
{
    if (a->address.id == b->address.id)
        return NULL;
    if (a->host.boot != b->host.boot)
        return "it is on another host";
    if (!sw_host_shares_loopback(&a->host, &b->host))
        return "it is in another network namespace";
    if (a->host.user != b->host.user)
        return "it runs as another user";
    return a->tcp_only || b->tcp_only ? "STAGEWIRE_LINK is tcp" : NULL;
}

sw_reach_t sw_card_reach_between(const sw_card_t *a, const sw_card_t *b)
{
    if (!sw_host_shares_loopback(&a->host, &b->host))
        return SW_REACH_NETWORK;
    return sw_card_why_tcp(a, b) ? SW_REACH_LOOPBACK : SW_REACH_NONE;
}
