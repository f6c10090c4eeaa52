/* Choosing the least salient weights, against a sort. */
#include "kernels/prune/choose.h"

#include "kernels/elementwise/elementwise.h"
#include "tests/support/array.h"
#include "tests/support/random.h"

enum { SIZE = 5003 };

typedef struct {
    float saliency;
    int index;
} entry;

static int by_rank(const void *left, const void *right)
{
    const entry *a = left, *b = right;
    return a->saliency < b->saliency ? -1 : a->saliency > b->saliency ? 1 : a->index - b->index;
}

/* The new mask, on the device. The saliency stands in for weights and diagonal too. */
static uint8_t *drop(nd_choice choice)
{
    nd_surgery_pass surgery = {ND_F32,
                               choice.saliency,
                               choice.mask,
                               choice.saliency,
                               .saliency = (float *)choice.saliency,
                               .shift = device_filled(choice.size * sizeof(float), NAN_BYTE),
                               .new_mask = device_filled(choice.size, NAN_BYTE)};
    choice.counts = device_filled(ND_DIGITS * sizeof(uint64_t), NAN_BYTE);
    assert_ok(nd_choose(rig_stream, &choice, &surgery.cut));
    assert_ok(
        nd_pass_run(rig_stream, &(nd_pass){ND_PASS_DROP, 1, 1, choice.size, .surgery = surgery}));
    device_free(choice.counts);
    device_free(surgery.shift);
    return surgery.new_mask;
}

/* Saliencies whose bits are base plus a number below spread. */
static void check_choice(uint32_t base, uint32_t spread, int survivors)
{
    test_random random = {spread};
    float saliency[SIZE];
    uint8_t mask[SIZE], ours[SIZE];
    entry ranked[SIZE];
    int alive = 0;
    for (int i = 0; i < SIZE; i++) {
        saliency[i] = nd_f32_from_bits(base + (uint32_t)random_below(&random, spread));
        mask[i] = random_below(&random, 8) > 0;
        if (mask[i]) ranked[alive++] = (entry){saliency[i], i};
    }
    float *their_saliency = device_filled(sizeof saliency, 0);
    copy_and_wait(their_saliency, saliency, sizeof saliency);
    uint8_t *their_mask = device_filled(sizeof mask, 0);
    copy_and_wait(their_mask, mask, sizeof mask);
    uint8_t *new_mask = drop((nd_choice){SIZE, their_saliency, their_mask, survivors});
    copy_and_wait(ours, new_mask, sizeof ours);

    qsort(ranked, alive, sizeof *ranked, by_rank);
    for (int i = 0; i < alive - survivors; i++)
        mask[ranked[i].index] = 0;
    assert_memory_equal(ours, mask, SIZE);
    device_free(new_mask);
    device_free(their_mask);
    device_free(their_saliency);
}

static void test_every_digit_can_decide(void **state)
{
    (void)state;
    const uint32_t one = nd_f32_bits(1), infinity = nd_f32_bits(INFINITY);
    const uint32_t kinds[][2] = {{0, infinity}, {one, 1 << 22}, {one, 1 << 11},   {one - 2, 4},
                                 {0, 1},        {0, 3},         {infinity - 1, 2}};
    const int survivors[] = {0, 1, 2048, 4000, SIZE};
    for (size_t i = 0; i < ND_COUNT(kinds); i++)
        for (size_t j = 0; j < ND_COUNT(survivors); j++)
            check_choice(kinds[i][0], kinds[i][1], survivors[j]);
}

/* All tie but the last, which is lower. So it goes, and the ones just before it survive. */
static void check_long_tie(int64_t size)
{
    enum { SURVIVORS = 30, TAIL = 100 };
    const float lower = 1;
    float *saliency = device_filled(size * sizeof(float), NAN_BYTE);
    assert_ok(nd_elementwise_for(rig_device)
                  ->fill(rig_stream, saliency, nd_f32_fill_word(2), size * sizeof(float)));
    copy_and_wait(saliency + size - 1, &lower, sizeof lower);
    uint8_t *new_mask = drop((nd_choice){size, saliency, NULL, SURVIVORS});

    uint8_t tail[TAIL];
    copy_and_wait(tail, new_mask + size - TAIL, TAIL);
    for (int i = 0; i < TAIL; i++)
        assert_int_equal(tail[i], i >= TAIL - 1 - SURVIVORS && i < TAIL - 1);
    device_free(new_mask);
    device_free(saliency);
}

static void test_a_tie_over_three_digits_of_index(void **state)
{
    (void)state;
    check_long_tie((1 << 22) + 65);
}

static void test_a_tie_beyond_32_bit_offsets(void **state)
{
    (void)state;
    check_long_tie(huge_count_or_skip(10));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_digit_can_decide),
        cmocka_unit_test(test_a_tie_over_three_digits_of_index),
        cmocka_unit_test(test_a_tie_beyond_32_bit_offsets),
    };
    return cmocka_run_group_tests(tests, rig_start, rig_stop);
}
