/* The 1F1B schedule over the stage verbs, with no torch. Start one process a stage:
 *
 *   for rank in 0 1 2; do ./one_f_one_b /tmp $rank 3 & done; wait
 *
 * Stage s multiplies its input by one weight, s + 2, and the loss is the sum of the outputs. */
#include "example.h"

#include <stdbool.h>

enum { MICROBATCHES = 8, WIDTH = 4 };

typedef struct row {
    double values[WIDTH];
} row_t;

typedef struct model {
    sw_stage_t stage;
    bool is_first, is_last;
    double weight, gradient, loss;
    row_t inputs[MICROBATCHES]; /* kept for the backward pass */
    row_t output, output_gradient, input_gradient;
} model_t;

static const int64_t row_shape[] = {WIDTH};
#define TENSOR(row)                                                                                \
    (&(sw_tensor_t){.data = (row).values, .shape = row_shape, .ndim = 1, .dtype = SW_FLOAT64})

static void forward(model_t *model, int microbatch)
{
    for (int i = 0; i < WIDTH; i++) {
        if (model->is_first)
            model->inputs[microbatch].values[i] = microbatch * WIDTH + i;
        model->output.values[i] = model->weight * model->inputs[microbatch].values[i];
        model->loss += model->output.values[i];
    }
}

static void backward(model_t *model, int microbatch)
{
    for (int i = 0; i < WIDTH; i++) {
        double upstream = model->is_last ? 1 : model->output_gradient.values[i];
        model->gradient += upstream * model->inputs[microbatch].values[i];
        model->input_gradient.values[i] = upstream * model->weight;
    }
}

/* Past the ends of the line the verbs do nothing, so every stage runs the same code. */
static void run_forward_only(model_t *model, int microbatches)
{
    for (int microbatch = 0; microbatch < microbatches; microbatch++) {
        check(sw_recv_forward(&model->stage, TENSOR(model->inputs[microbatch]), NULL));
        forward(model, microbatch);
        check(sw_send_forward(&model->stage, TENSOR(model->output), NULL));
    }
}

static void run_1f1b(model_t *model)
{
    const sw_stage_t *stage = &model->stage;
    int later_stages = stage->placement.ranks - 1 - stage->index;
    int warm_up = later_stages < MICROBATCHES ? later_stages : MICROBATCHES;
    run_forward_only(model, warm_up);

    /* The steady state: one forward, one backward. */
    if (warm_up < MICROBATCHES)
        check(sw_recv_forward(stage, TENSOR(model->inputs[warm_up]), NULL));
    for (int microbatch = warm_up; microbatch < MICROBATCHES; microbatch++) {
        forward(model, microbatch);
        check(sw_send_forward_recv_backward(stage, TENSOR(model->output),
                                            TENSOR(model->output_gradient), NULL));
        backward(model, microbatch - warm_up);
        const sw_tensor_t *next =
            microbatch + 1 < MICROBATCHES ? TENSOR(model->inputs[microbatch + 1]) : NULL;
        check(sw_send_backward_recv_forward(stage, TENSOR(model->input_gradient), next, NULL));
    }

    /* The cool-down. */
    for (int microbatch = MICROBATCHES - warm_up; microbatch < MICROBATCHES; microbatch++) {
        check(sw_recv_backward(stage, TENSOR(model->output_gradient), NULL));
        backward(model, microbatch);
        check(sw_send_backward(stage, TENSOR(model->input_gradient), NULL));
    }
}

int main(int argc, char **argv)
{
    if (argc != 4) {
        fprintf(stderr, "usage: %s DIRECTORY RANK RANKS\n", argv[0]);
        return EXIT_FAILURE;
    }
    int rank = (int)strtol(argv[2], NULL, 10), ranks = (int)strtol(argv[3], NULL, 10);
    sw_group_t *group = join(argv[1], rank, ranks);
    model_t model = {
        .stage = {group, {.ranks = ranks, .stages_per_rank = 1}, rank, TIMEOUT_MS},
        .is_first = rank == 0,
        .is_last = rank == ranks - 1,
        .weight = rank + 2,
    };

    run_1f1b(&model);
    printf("stage %d: gradient %.0f\n", rank, model.gradient);
    model.loss = 0;
    run_forward_only(&model, MICROBATCHES);
    if (model.is_last)
        printf("forward only: loss %.0f\n", model.loss);

    check(sw_group_close(group));
    sw_group_destroy(group);
    return EXIT_SUCCESS;
}
