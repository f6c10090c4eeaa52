#include "tests/unit/optim/coding.h"

#include "kernels/quant/book.h"

static bool is_early(array_coding c)
{
    return c.step <= 10;
}

static int code_of_zero(array_coding c)
{
    return (c.scale < 0 ? c.is_square : c.unsigned_book) ? 0 : 127;
}

static double wide_size(double scale, int rank)
{
    const int e = ilogb(scale), per_octave = 1 << (int)(8 * (ldexp(-scale, -e) - 1));
    const int octave = rank / per_octave;
    const double fraction = (double)(rank % per_octave) / per_octave;
    return octave ? ldexp(1 + fraction, e + octave - 1) : ldexp(fraction, e);
}

double scale_of_block(array_coding c, double least_square, double absmax)
{
    const double reach = c.step <= 2 ? 0 : is_early(c) ? 0x1p-21 : 0x1p-10;
    const double square = c.is_square ? absmax : c.is_mean ? pow(absmax / 8, 2) : 0;
    if (least_square >= reach * square)
        return c.is_square || is_early(c) ? absmax : absmax / 0.99296875;
    const double least = c.is_square ? least_square : sqrt(least_square) / (c.is_slow ? 256 : 8);
    double scale = -ldexp(1 + 7.0 / 8, ilogb(least));
    while (wide_size(scale, c.is_square ? 255 : 127) < absmax)
        scale += ldexp(1.0 / 8, ilogb(least));
    return scale;
}

double value_of_code(array_coding c, int code)
{
    if (!(c.scale < 0)) return nd_dynamic_books()[c.unsigned_book].values[code] * c.scale;
    const int rank = code - code_of_zero(c);
    return rank < 0 ? -wide_size(c.scale, -rank) : wide_size(c.scale, rank);
}

int code_of_value(array_coding c, double x, int64_t element)
{
    const int zero = code_of_zero(c);
    if (c.scale == 0 || (c.is_square && x <= 0)) return zero;
    if (c.scale > 0 && (is_early(c) || !(c.is_square || c.is_slow)))
        return nd_nearest_code(nd_dynamic_books()[c.unsigned_book].values, (float)(x / c.scale));

    const uint32_t bits = (uint32_t)c.step * 0x9e3779b9u + (uint32_t)element * 0xc13fa9a9u;
    const double dither = ldexp(bits, -32);
    const int direction = x < 0 ? -1 : 1, last = x < 0 ? 0 : c.scale < 0 && zero ? 254 : 255;
    int code = zero + (c.scale < 0 && c.is_square);
    while (code != last && fabs(x) >= fabs(dither * value_of_code(c, code) +
                                           (1 - dither) * value_of_code(c, code + direction)))
        code += direction;
    return code;
}
