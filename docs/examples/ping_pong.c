/* Two ranks pass a tensor back and forth. Start both with the same directory:
 *
 *   ./ping_pong /tmp 0 & ./ping_pong /tmp 1
 */
#include "example.h"

enum { TURNS = 10 };

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s DIRECTORY RANK\n", argv[0]);
        return EXIT_FAILURE;
    }
    int rank = (int)strtol(argv[2], NULL, 10), peer = 1 - rank;
    sw_group_t *group = join(argv[1], rank, 2);

    float values[2][3] = {{0}};
    sw_tensor_t tensor = {
        .data = values, .shape = (int64_t[]){2, 3}, .ndim = 2, .dtype = SW_FLOAT32};
    for (int turn = 0; turn < TURNS; turn++) {
        sw_request_t *request;
        if (turn % 2 == rank) {
            values[1][2] += 1;
            check(sw_isend(group, &tensor, peer, 0, &request));
        } else {
            check(sw_irecv(group, &tensor, peer, 0, &request));
        }
        check(sw_request_wait(request, TIMEOUT_MS));
        sw_request_free(request);
    }
    printf("rank %d counted to %g\n", rank, values[1][2]);

    check(sw_group_close(group));
    sw_group_destroy(group);
    return EXIT_SUCCESS;
}
