#include "tests/unit/sparse/rig.h"

void assert_same(const char *what, int64_t i, float found, float wanted)
{
    if (found != wanted && !(isnan(found) && isnan(wanted)))
        fail_msg("%s[%lld] is %.9g, not %.9g", what, (long long)i, found, wanted);
}

static double draw(filling kind, int64_t i, test_random *random)
{
    const double sign = random_below(random, 2) ? 1 : -1;
    switch (kind) {
    case NORMAL: return random_normal(random);
    case FEW_VALUES: return sign * (double)random_below(random, 4);
    case ZEROS: return sign * 0.0;
    case MOSTLY_ZEROS: return random_below(random, 300) ? sign * 0.0 : random_normal(random);
    case RISING: return 1 + (double)i / 1024;
    default: return sign * exp2(10 - 40 * random_uniform(random));
    }
}

void array_draw(array *a, filling kind, test_random *random)
{
    for (int64_t i = 0; i < a->count; i++)
        set(a, i, draw(kind, i, random));
}

typedef struct {
    float size;
    int index;
} contender;

static int by_index(const void *left, const void *right)
{
    return ((const contender *)left)->index - ((const contender *)right)->index;
}

static int by_size(const void *left, const void *right)
{
    const float a = ((const contender *)left)->size, b = ((const contender *)right)->size;
    if (!isnan(a) != !isnan(b)) return isnan(a) ? -1 : 1;
    return a > b ? -1 : a < b ? 1 : by_index(left, right);
}

void sort_out_largest(const float *values, int length, int kept, uint16_t *indices)
{
    contender *all = zeroed(length, sizeof *all);
    for (int i = 0; i < length; i++)
        all[i] = (contender){fabsf(values[i]), i};
    qsort(all, length, sizeof *all, by_size);
    qsort(all, kept, sizeof *all, by_index);
    for (int entry = 0; entry < kept; entry++)
        indices[entry] = (uint16_t)all[entry].index;
    free(all);
}
