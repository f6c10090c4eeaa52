/* Over long runs, 8-bit state must move every weight about as far as f32 state does.
 *
 * Each scene is one block of gradients, which three tensors take, one with each kind of state. The
 * weights are zeroed before every step and lr is 1, so afterwards they are the step itself. */
#include "tests/unit/optim/rig.h"

enum { SIZE = ND_STATE_BLOCK, KINDS = 3, STEPS = 1500, SETTLING_STEPS = 12, LAST_STEPS = 200 };

/* Element 0 has gradients of 1, or a spike. The others have these, and are the ones judged. */
typedef struct {
    const char *name;
    double size;
    double leeway;  /* the factor by which a step may be too long, or a weight's path be off */
    double decades; /* over which the sizes spread, downward */
    double noise;   /* the standard deviation, as a share of the size */
    int every;      /* if above 0, only one in so many has that size, and the rest have 1 */
    double change;  /* if above 0, the factor by which the size changes at step at */
    double spike;   /* if above 0, element 0 has this at step at, and is otherwise as the rest */
    int at;
} scene;

static const scene scenes[] = {
    {"all alike", 1, 1.5, .noise = 1},
    {"all negative", -1, 1.02, .every = 1},
    {"small", 3e-2, 2},
    {"near the end of the books", 1.3e-3, 2},
    {"below the books", 3e-4, 2},
    {"far below the books", -1e-7, 2},
    {"small and noisy", 1e-4, 3, .noise = 1},
    {"every other one small", 3e-4, 2, .every = 2},
    {"a lone small one", -1e-6, 2, .every = 200},
    {"six decades", 1, 3, .decades = 6, .noise = 1},
    {"growing", 0.05, 2, .change = 4, .at = 300},
    {"shrinking", 0.5, 2, .change = 0.2, .at = 100},
    {"a spike of 100", 1, 2, .spike = 100, .at = 200},
    {"a spike of 1e4", 1, 2, .spike = 1e4, .at = 2},
    {"a first spike of 1e6", 1e-2, 2, .spike = 1e6, .at = 1},
    {"a spike of 1e6 in noise", 1e-2, 3, .noise = 1, .spike = 1e6, .at = 50},
    {"a spike of 1e12", -1e-2, 2.5, .decades = 1, .spike = 1e12, .at = 5},
    {"a spike of 1e19", 1, 3, .decades = 1, .spike = 1e19, .at = 50},
    {"a first spike of 1e21", 1e-2, 1.5, .noise = 1, .spike = 1e21, .at = 1},
    {"a spike of 1e21", -1, 1.3, .spike = 1e21, .at = 50},
    {"a late spike of 1e12", 1, 3, .noise = 1, .spike = 1e12, .at = 1000},
    {"a spike of 3e38", 1, 1.5, .noise = 1, .spike = 3e38, .at = 50},
};
enum { SCENES = ND_COUNT(scenes), TENSORS = SCENES * KINDS };

static float gradient(const scene *s, int step, int i, test_random *random)
{
    if (i == 0 && s->spike > 0 && step == s->at) return (float)s->spike;
    if (s->every ? (i + 1) % s->every : i == 0 && s->spike == 0) return 1;
    const double size = s->size * (s->change > 0 && step >= s->at ? s->change : 1);
    const double noise = s->noise > 0 ? s->noise * random_normal(random) : 0;
    return (float)(size * pow(10, -s->decades * (i * 37 % SIZE) / SIZE) * (1 + noise));
}

typedef struct {
    float weights[SCENES][KINDS][SIZE], grads[SCENES][SIZE];
    float arrays[TENSORS][ND_MAX_STATE_ARRAYS][SIZE], scales[TENSORS][ND_MAX_STATE_ARRAYS][SIZE];
    nd_step_verdict verdict;
} arrays;

static void describe(arrays *device, const nd_first_order_hyper *hyper, int step,
                     nd_step_tensor *tensors)
{
    for (int k = 0; k < TENSORS; k++) {
        tensors[k] = (nd_step_tensor){.count = SIZE,
                                      .step = step,
                                      .hyper = hyper,
                                      .dtype = ND_F32,
                                      .param = device->weights[k / KINDS][k % KINDS],
                                      .grad_dtype = ND_F32,
                                      .grad = device->grads[k / KINDS],
                                      .kind = (nd_state_kind)(k % KINDS)};
        for (int s = 0; s < ND_MAX_STATE_ARRAYS; s++) {
            tensors[k].arrays[s] = device->arrays[k][s];
            tensors[k].arrays[ND_SCALES + s] = device->scales[k][s];
        }
    }
}

/* What a weight has done so far. */
typedef struct {
    double usual_step; /* a running mean of its size */
    double late_path;
} track;

static void expect_ratio(const char *name, const char *what, const scene *s, int kind, int i,
                         double ratio, double least)
{
    if (!(ratio >= least && ratio <= s->leeway))
        fail_msg("%s, %s, kind %d: the %s of element %d is %g times f32's", name, s->name, kind,
                 what, i, ratio);
}

/* In noise, f32's step is now and then tiny by chance, so its usual size counts too. An element
 * that has forgotten its first two gradients may at first go another way than f32's. */
static void follow(const char *name, int step, const scene *s, float weights[KINDS][SIZE],
                   track tracks[KINDS][SIZE])
{
    for (int i = 1; i < SIZE; i++) {
        const double theirs = fabsf(weights[ND_STATE_FP32][i]);
        double *usual = &tracks[ND_STATE_FP32][i].usual_step;
        *usual += (theirs - *usual) / ND_MIN(step, 20);
        for (int kind = 0; kind < KINDS; kind++) {
            const double allowed = s->noise > 0 ? fmax(theirs, *usual) : theirs;
            if (s->noise == 0 || step > SETTLING_STEPS)
                expect_ratio(name, "step", s, kind, i, fabsf(weights[kind][i]) / allowed, 0);
            if (step > STEPS - LAST_STEPS) tracks[kind][i].late_path += weights[kind][i];
            if (step == STEPS)
                expect_ratio(name, "path", s, kind, i,
                             tracks[kind][i].late_path / tracks[ND_STATE_FP32][i].late_path,
                             1 / s->leeway);
        }
    }
}

static void run(const char *name, nd_algorithm algorithm, nd_first_order_hyper hyper)
{
    hyper.lr = 1;
    hyper.percentile_clipping = 100;
    arrays *host = zeroed(1, sizeof *host), *device;
    track(*tracks)[KINDS][SIZE] = zeroed(SCENES, sizeof *tracks);
    nd_step_tensor tensors[TENSORS];
    nd_step_task task = {algorithm, tensors, TENSORS, .grad_scale = 1, .check = true};
    const nd_first_order_kernels *kernels = nd_first_order_for(rig_device);
    void *workspace;
    assert_ok(rig_device->alloc(rig_device, sizeof *device, (void **)&device));
    assert_ok(nd_stream_fill(rig_stream, device, 0, sizeof *device));
    describe(device, &hyper, 1, tensors);
    task.verdict = &device->verdict;
    assert_ok(rig_device->alloc(rig_device, kernels->workspace(rig_device, &task), &workspace));

    test_random random = {1};
    for (int step = 1; step <= (test_small() ? 12 : STEPS); step++) {
        for (int k = 0; k < SCENES * SIZE; k++)
            host->grads[k / SIZE][k % SIZE] = gradient(&scenes[k / SIZE], step, k % SIZE, &random);
        describe(device, &hyper, step, tensors);
        assert_ok(nd_stream_fill(rig_stream, device->weights, 0, sizeof device->weights));
        assert_ok(nd_stream_copy(rig_stream, device->grads, host->grads, sizeof host->grads));
        assert_ok(kernels->step(rig_stream, &task, workspace));
        assert_ok(nd_stream_copy(rig_stream, host->weights, device->weights, sizeof host->weights));
        assert_ok(nd_stream_wait(rig_stream));
        /* Without noise there is no variance, and f32's centered steps grow without bound. */
        for (int k = 0; k < SCENES; k++)
            if (!hyper.centered || scenes[k].noise > 0)
                follow(name, step, &scenes[k], host->weights[k], tracks[k]);
    }
    rig_device->free(rig_device, workspace);
    rig_device->free(rig_device, device);
    free(tracks);
    free(host);
}

#define MOMENTS .betas = {0.9, 0.999, 0.9999}, .eps = 1e-8
#define RMSPROP .alpha = 0.99, .eps = 1e-8

static void adam_and_its_kin_track_f32(void **state)
{
    (void)state;
    run("adam", ND_ADAM, (nd_first_order_hyper){MOMENTS});
    run("amsgrad", ND_LAMB, (nd_first_order_hyper){MOMENTS, .amsgrad = true});
    run("ademamix", ND_ADEMAMIX, (nd_first_order_hyper){MOMENTS, .alpha = 5});
}

static void rmsprop_and_adagrad_track_f32(void **state)
{
    (void)state;
    run("rmsprop", ND_RMSPROP, (nd_first_order_hyper){RMSPROP});
    run("momentum", ND_RMSPROP, (nd_first_order_hyper){RMSPROP, .momentum = 0.9});
    run("centered", ND_RMSPROP, (nd_first_order_hyper){RMSPROP, .centered = true});
    run("adagrad", ND_ADAGRAD, (nd_first_order_hyper){.eps = 1e-10});
}

/* These divide by nothing, so a spike may cost its neighbours their momentum, but no more. */
static void a_spike_throws_no_neighbour_of_a_momentum(void **state)
{
    (void)state;
    static const char *const names[] = {"sgd damped", "lion"};
    for (size_t k = 0; k < ND_COUNT(names); k++) {
        const variant *v = variant_named(names[k]);
        model m = model_open(v->algorithm);
        tensor *t = model_add(&m, v->hyper, (layout){SIZE, ND_F32, ND_F32, ND_STATE_BLOCKWISE8});
        for (int step = 1; step <= 30; step++) {
            const double grad = step <= 2 ? -1 : 1;
            set(t, GRAD, 0, step == 2 ? 1e21 : grad);
            set(t, GRAD, 1, grad);
            set(t, PARAM, 1, 0);
            model_step(&m);
            const double moved = -get(t, PARAM, 1) / (v->hyper.lr * grad);
            assert_true(moved >= 0.69 && moved <= 1.61);
        }
        model_close(&m);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(adam_and_its_kin_track_f32),
        cmocka_unit_test(rmsprop_and_adagrad_track_f32),
        cmocka_unit_test(a_spike_throws_no_neighbour_of_a_momentum),
    };
    return cmocka_run_group_tests(tests, rig_start, rig_stop);
}
