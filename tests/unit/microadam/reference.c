#include "tests/unit/microadam/reference.h"

plain_codes plain_codes_open(int64_t count, int64_t block)
{
    const int64_t blocks = count / block + (count % block > 0);
    return (plain_codes){count,
                         block,
                         blocks,
                         zeroed(count, 1),
                         zeroed(blocks, sizeof(float)),
                         zeroed(blocks, sizeof(float))};
}

void plain_codes_close(plain_codes *c)
{
    free(c->codes);
    free(c->lo);
    free(c->hi);
}

/* bf16 has eight significant bits, and no spacing below 2^-133. */
static float to_bf16(double (*direction)(double), float value)
{
    const double spacing = value ? fmax(ldexp(1, ilogbf(value) - 7), 0x1p-133) : 1;
    return (float)(direction(value / spacing) * spacing);
}

static float step_of(const plain_codes *c, int64_t block)
{
    return (c->hi[block] - c->lo[block]) / 15;
}

void plain_encode(plain_codes *c, const float *x)
{
    for (int64_t i = 0; i < c->count; i++) {
        const int64_t b = i / c->block;
        const float below = to_bf16(floor, x[i]), above = to_bf16(ceil, x[i]);
        if (i % c->block == 0 || below < c->lo[b]) c->lo[b] = below;
        if (i % c->block == 0 || above > c->hi[b]) c->hi[b] = above;
    }
    for (int64_t i = 0; i < c->count; i++) {
        const float step = step_of(c, i / c->block);
        const float code = step ? floorf((x[i] - c->lo[i / c->block]) / step + 0.5f) : 0;
        c->codes[i] = (uint8_t)fminf(fmaxf(code, 0), 15);
    }
}

float plain_decode(const plain_codes *c, int64_t i, float alpha, nd_dtype dtype)
{
    return nd_round_to(dtype,
                       fmaf(c->codes[i], step_of(c, i / c->block), c->lo[i / c->block]) * alpha);
}

packed_codes packed_codes_open(const plain_codes *like)
{
    return (packed_codes){array_open(ND_U8, (like->count + 1) / 2),
                          array_open(ND_BF16, like->blocks), array_open(ND_BF16, like->blocks)};
}

void packed_codes_close(packed_codes *c)
{
    array_close(&c->codes);
    array_close(&c->lo);
    array_close(&c->hi);
}

void assert_codes_equal(packed_codes *found, const plain_codes *wanted)
{
    array_fetch(&found->codes);
    array_fetch(&found->lo);
    array_fetch(&found->hi);
    for (int64_t b = 0; b < wanted->blocks; b++) {
        assert_same("lo", b, get(&found->lo, b), wanted->lo[b]);
        assert_same("hi", b, get(&found->hi, b), wanted->hi[b]);
        /* Or the bits would depend on which zero a back end met first. */
        assert_true(get(&found->lo, b) || !signbit(get(&found->lo, b)));
    }
    const uint8_t *bytes = found->codes.host;
    for (int64_t i = 0; i < 2 * found->codes.count; i++) {
        const int code = i % 2 ? bytes[i / 2] % 16 : bytes[i / 2] / 16;
        assert_same("codes", i, (float)code, i < wanted->count ? (float)wanted->codes[i] : 0);
    }
}

static int length_from(const plain_adam *adam, int64_t start)
{
    return (int)ND_MIN(adam->error.count - start, adam->shape.topk_block);
}

static int kept_from(const plain_adam *adam, int64_t start)
{
    return (int)ceil(length_from(adam, start) * adam->shape.density);
}

plain_adam plain_adam_open(window_shape shape, nd_dtype arithmetic, int64_t count,
                           int64_t quant_block)
{
    plain_adam adam = {shape, arithmetic, .error = plain_codes_open(count, quant_block)};
    for (int64_t start = 0; start < count; start += shape.topk_block)
        adam.entries += kept_from(&adam, start);
    adam.positions = zeroed(shape.window * adam.entries, sizeof *adam.positions);
    adam.values = zeroed(shape.window * adam.entries, sizeof *adam.values);
    return adam;
}

void plain_adam_close(plain_adam *adam)
{
    plain_codes_close(&adam->error);
    free(adam->positions);
    free(adam->values);
}

/* Takes the next row out of sums. */
static void take_row(plain_adam *adam, float *sums)
{
    static uint16_t indices[UINT16_MAX + 1];
    int64_t entry = adam->steps++ % adam->shape.window * adam->entries;
    for (int64_t start = 0; start < adam->error.count; start += adam->shape.topk_block) {
        sort_out_largest(sums + start, length_from(adam, start), kept_from(adam, start), indices);
        for (int k = 0; k < kept_from(adam, start); k++, entry++) {
            const int64_t i = adam->positions[entry] = start + indices[k];
            sums[i] -= adam->values[entry] = nd_round_to(ND_BF16, sums[i]);
        }
    }
}

static void find_directions(const plain_adam *adam, const settings *s, float *updates,
                            double *sizes)
{
    struct {
        double first, unsigned_first, second;
    } *sums = zeroed(adam->error.count, sizeof *sums);
    for (int64_t row = 0; row < ND_MIN(adam->steps, adam->shape.window); row++) {
        const double age = (double)((adam->steps - 1 - row) % adam->shape.window);
        const double decays[] = {pow(s->betas[0], age), pow(s->betas[1], age)};
        for (int64_t entry = row * adam->entries; entry < (row + 1) * adam->entries; entry++) {
            const double value = adam->values[entry];
            sums[adam->positions[entry]].first += decays[0] * value;
            sums[adam->positions[entry]].unsigned_first += decays[0] * fabs(value);
            sums[adam->positions[entry]].second += decays[1] * value * value;
        }
    }
    const double c1 = (1 - s->betas[0]) / (1 - pow(s->betas[0], (double)adam->steps));
    const double c2 = (1 - s->betas[1]) / (1 - pow(s->betas[1], (double)adam->steps));
    for (int64_t i = 0; i < adam->error.count; i++) {
        const double scale = sums[i].second ? c1 / (sqrt(c2 * sums[i].second) + s->eps) : 0;
        updates[i] = nd_round_to(adam->arithmetic, (float)(scale * sums[i].first));
        sizes[i] = scale * sums[i].unsigned_first;
    }
    free(sums);
}

void plain_adam_step(plain_adam *adam, const settings *s, const float *grads, float *updates,
                     double *sizes)
{
    const nd_dtype type = adam->arithmetic;
    plain_codes *error = &adam->error;
    float *x = zeroed(error->count, sizeof *x);
    for (int64_t i = 0; i < error->count; i++)
        x[i] = nd_round_to(type, grads[i] + plain_decode(error, i, 1, type));
    take_row(adam, x);
    plain_encode(error, x);
    find_directions(adam, s, updates, sizes);
    if (s->alpha > 0) {
        for (int64_t i = 0; i < error->count; i++) {
            const float fed = plain_decode(error, i, (float)s->alpha, type);
            updates[i] = nd_round_to(type, updates[i] + fed);
            sizes[i] += fabsf(fed);
            x[i] = plain_decode(error, i, (float)(1 - s->alpha), type);
        }
        plain_encode(error, x);
    }
    free(x);
}
