#include "link/tcp/proxy_dial.h"

#include "base/list.h"
#include "base/state.h"
#include "base/system.h"

#include <errno.h>
#include <stdlib.h>

typedef struct dial {
    sw_list_t node;
    sw_link_t *link;
    int socket;
    sw_dialer_t dialer;
} dial_t;

static SW_STATE sw_list_t dials = SW_LIST_INIT(dials);

static void end_dial(dial_t *dial)
{
    sw_list_remove(&dial->node);
    sw_fd_close(&dial->socket);
    free(dial);
}

sw_status_t sw_tcp_dial_for_proxy(sw_link_t *link)
{
    dial_t *dial = malloc(sizeof *dial);
    if (!dial)
        return SW_FAIL_MEMORY();
    *dial = (dial_t){.link = link, .socket = sw_tcp_socket(link)};
    sw_list_append(&dials, &dial->node);
    sw_status_t status = dial->socket < 0 || sw_tcp_connect(link, dial->socket)
                             ? SW_FAIL_ERRNO("cannot connect")
                             : sw_poller_add_pending(link->endpoint->poller.traffic, dial->socket);
    if (status == SW_OK)
        sw_tcp_keep_alive(link, dial->socket);
    else
        end_dial(dial);
    return status;
}

void sw_tcp_advance_proxy_dials(void)
{
    SW_FOR_EACH (dial_t, dial, node, &dials) {
        sw_link_t *link = dial->link;
        int error =
            link->end ? EPIPE : sw_tcp_shake_hands(link, dial->socket, SW_FOR_PROXY, &dial->dialer);
        if (error == EAGAIN)
            continue;
        epoll_ctl(link->endpoint->poller.traffic, EPOLL_CTL_DEL, dial->socket, NULL);
        if (link->endpoint->dialled_for_proxy(link, error ? -1 : dial->socket))
            dial->socket = -1;
        end_dial(dial);
    }
}

void sw_tcp_close_proxy_dials(void)
{
    SW_FOR_EACH (dial_t, dial, node, &dials)
        end_dial(dial);
}
