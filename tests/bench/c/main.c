/* One rank of one contender. It sleeps on the driver's socket while the others take their turns. */
#include "contender.h"
#include "turns.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

_Noreturn void fail(const char *cause)
{
    fprintf(stderr, "benchmark rank: %s\n", cause);
    exit(EXIT_FAILURE);
}

/* Before the contender starts, so that its threads stay on this core too. */
static void pin(long core)
{
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    if (sched_setaffinity(0, sizeof cores, &cores) != 0)
        fail("cannot pin to the core");
}

static int connect_to_driver(const char *directory)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/driver", directory);
    int driver = socket(AF_UNIX, SOCK_STREAM, 0);
    if (driver < 0 || connect(driver, (struct sockaddr *)&address, sizeof address) != 0)
        fail("cannot reach the driver");
    return driver;
}

/* Mapped until the process ends. */
static _Atomic int *share_word(const char *directory)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/word", directory);
    int file = open(path, O_RDWR | O_CREAT, S_IRUSR | S_IWUSR);
    void *word = file >= 0 && ftruncate(file, sizeof(int)) == 0
                     ? mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                     : MAP_FAILED;
    if (word == MAP_FAILED || close(file) != 0)
        fail("cannot share memory with the other rank");
    return word;
}

int main(int argc, char **argv)
{
    static laps_t laps;
    if (argc != 4)
        fail("run.py starts this, with a directory, a rank and a core");
    int rank = (int)strtol(argv[2], NULL, 10);
    pin(strtol(argv[3], NULL, 10));
    memset(&laps, 0, sizeof laps); /* no page faults while timing */
    _Atomic int *word = share_word(argv[1]);
    int driver = connect_to_driver(argv[1]);
    dprintf(driver, "%s\n", contender_open(argv[1], rank));

    turn_t turn;
    while (recv(driver, &turn, sizeof turn, MSG_WAITALL) == sizeof turn) {
        take_turn(&turn, rank, word, &laps);
        ssize_t size = (ssize_t)sizeof laps.count * (1 + laps.count);
        if (write(driver, &laps, (size_t)size) != size)
            fail("cannot answer the driver");
    }
    contender_close();
    return EXIT_SUCCESS;
}
