#include "link/host.h"

#include "base/siphash.h"
#include "base/system.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Each line of the map is a first id inside, a first id outside, and a count. */
static uint64_t outer_user(void)
{
    uint64_t user = geteuid(), count;
    sw_text_t map = sw_read_text("/proc/self/uid_map");
    char *rest = map.chars;
    do {
        uint64_t inside = strtoull(rest, &rest, 10), outside = strtoull(rest, &rest, 10);
        count = strtoull(rest, &rest, 10);
        if (user - inside < count)
            return outside + user - inside;
    } while (count > 0);
    return user;
}

sw_host_t sw_host_identify(void)
{
    sw_text_t boot = sw_read_text("/proc/sys/kernel/random/boot_id");
    if (!boot.chars[0])
        gethostname(boot.chars, sizeof boot.chars - 1);
    struct stat namespace = {0};
    stat("/proc/self/ns/net", &namespace);
    return (sw_host_t){sw_siphash((uint64_t[2]){0}, boot.chars, strlen(boot.chars)),
                       namespace.st_ino, outer_user()};
}
