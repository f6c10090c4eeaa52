/* The microkernels, and the choice among them.
 *
 * Mapping: a panel stays in the first-level cache while the lines pass it. With vectors, a few
 *          lines meet one or two vectors of rows at a time: each word of a line is broadcast, and
 *          the sums stay in registers. With AMX, four tiles hold the sums of a whole block.
 * Traffic: the lines come from the second-level cache once for each panel.
 * Bound:   the multiply-adds; with AMX, the second-level cache. */
#include "kernels/common/cpu/microkernel.h"

#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

/* An older compiler knows neither AMX nor AVX-512 BF16, and its build does without both. */
#if __has_include(<amxtileintrin.h>) || __has_include(<amxintrin.h>)
#define KNOWS_AMX
#endif
#endif

static inline const uint32_t *panel_at(const nd_microtask *task, int row)
{
    return task->panels + row / ND_PANEL_ROWS * task->panel_pitch + row % ND_PANEL_ROWS;
}

static inline uint32_t *sums_at(const nd_microtask *task, int line, int row)
{
    const int in_panel = row % ND_PANEL_ROWS;
    return task->sums + (row - in_panel) * task->line_count + line * ND_PANEL_ROWS + in_panel;
}

/* ---- Vectors ---- */

#define VECTOR_OF(element, bytes) element __attribute__((vector_size(bytes), may_alias))
#define UNROLLED _Pragma("GCC unroll 8")

/* Adds the products of height lines with width vectors of rows. It is a macro because the vector's
 * type varies. multiply_add(sum, rows, word) takes the word as an element of that vector. */
#define ADD_LINES(vector, height, width, multiply_add, task, line, row)                            \
    do {                                                                                           \
        vector sum[height][width] = {0};                                                           \
        const nd_stretch *lines = (task)->lines + (line);                                          \
        const uint32_t *panel = panel_at(task, row);                                               \
        for (int64_t k = 0; k < (task)->words; k++) {                                              \
            const vector *rows = (const vector *)(panel + k * ND_PANEL_ROWS);                      \
            UNROLLED for (int n = 0; n < (height); n++)                                            \
            {                                                                                      \
                __typeof__(sum[0][0][0]) word;                                                     \
                memcpy(&word, lines[n].bytes + k * sizeof word, sizeof word);                      \
                UNROLLED for (int m = 0; m < (width); m++) sum[n][m] =                             \
                    multiply_add(sum[n][m], rows[m], word);                                        \
            }                                                                                      \
        }                                                                                          \
        uint32_t *sums = sums_at(task, line, row);                                                 \
        UNROLLED for (int i = 0; i < (height); i++)                                                \
            UNROLLED for (int m = 0; m < (width); m++)((vector *)(sums + i * ND_PANEL_ROWS))[m] += \
            sum[i][m];                                                                             \
    } while (0)

/* Does the whole task, height lines by two vectors at a time. If the last rows fit one vector, they
 * meet eight lines at a time, which is enough independent sums to hide the additions' latency. */
#define ADD_ALL(vector, height, multiply_add, task)                                                \
    do {                                                                                           \
        const int lanes = sizeof(vector) / sizeof(uint32_t);                                       \
        int row = 0;                                                                               \
        for (; row + lanes < (task)->rows; row += 2 * lanes)                                       \
            for (int line = 0; line < (task)->line_count; line += (height))                        \
                ADD_LINES(vector, height, 2, multiply_add, task, line, row);                       \
        for (int line = 0; row < (task)->rows && line < (task)->line_count; line += 8)             \
            ADD_LINES(vector, 8, 1, multiply_add, task, line, row);                                \
    } while (0)

#define MULTIPLY_ADD(sum, rows, word) ((sum) + (rows) * (word))

/* Every processor has vectors this wide. The compiler would pass wider ones through memory. */
typedef VECTOR_OF(float, 16) four_floats;

static bool always(void)
{
    return true;
}

static void portable_f32(const nd_microtask *task)
{
    ADD_ALL(four_floats, 4, MULTIPLY_ADD, task);
}

#ifdef __x86_64__

/* ---- AVX2 ---- */

typedef VECTOR_OF(float, 32) eight_floats;
typedef VECTOR_OF(uint32_t, 32) eight_words;

#define ADD_I16_PAIRS(sum, rows, word)                                                             \
    ((sum) + (eight_words)_mm256_madd_epi16((__m256i)(rows), _mm256_set1_epi32(word)))

static bool has_avx2(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

__attribute__((target("avx2,fma"))) static void avx2_f32(const nd_microtask *task)
{
    ADD_ALL(eight_floats, 4, MULTIPLY_ADD, task);
}

/* AVX2's products of bytes saturate, so they cannot serve i8. */
__attribute__((target("avx2"))) static void avx2_i16(const nd_microtask *task)
{
    ADD_ALL(eight_words, 4, ADD_I16_PAIRS, task);
}

/* ---- AVX-512 ---- */

typedef VECTOR_OF(float, 64) sixteen_floats;
typedef VECTOR_OF(uint32_t, 64) sixteen_words; /* They are unsigned, since sums may wrap. */

#define ADD_I8_QUADS(sum, rows, word)                                                              \
    (sixteen_words) _mm512_dpbusd_epi32((__m512i)(sum), (__m512i)(rows), _mm512_set1_epi32(word))

static bool has_avx512(void)
{
    return __builtin_cpu_supports("avx512f");
}

static bool has_avx512_vnni(void)
{
    return __builtin_cpu_supports("avx512vnni");
}

__attribute__((target("avx512f"))) static void avx512_f32(const nd_microtask *task)
{
    ADD_ALL(sixteen_floats, 8, MULTIPLY_ADD, task);
}

/* One side must be unsigned. So the panels have 128 added to each code, and 128 times the sum of a
 * line is taken off again. */
__attribute__((target("avx512f,avx512vnni"))) static void avx512_i8(const nd_microtask *task)
{
    for (int line = 0; line < task->line_count; line++) {
        const __m512i *steps = (const __m512i *)task->lines[line].bytes;
        __m512i sum = _mm512_setzero_si512();
        for (int step = 0; step < task->words / ND_STEP_WORDS; step++)
            sum = _mm512_dpbusd_epi32(sum, _mm512_set1_epi8(INT8_MIN), steps[step]);
        const uint32_t excess = _mm512_reduce_add_epi32(sum);
        for (int row = 0; row < task->rows; row += ND_PANEL_ROWS)
            for (int half = 0; half < 2; half++)
                ((sixteen_words *)sums_at(task, line, row))[half] -= excess;
    }
    ADD_ALL(sixteen_words, 8, ADD_I8_QUADS, task);
}

#endif

#ifdef KNOWS_AMX

/* ---- AVX-512 BF16 ---- */

#define ADD_BF16_PAIRS(sum, rows, word)                                                            \
    _mm512_dpbf16_ps(sum, (__m512bh)(rows), (__m512bh)_mm512_set1_ps(word))

static bool has_avx512_bf16(void)
{
    return __builtin_cpu_supports("avx512bf16");
}

__attribute__((target("avx512f,avx512bf16"))) static void avx512_bf16(const nd_microtask *task)
{
    ADD_ALL(sixteen_floats, 8, ADD_BF16_PAIRS, task);
}

/* ---- AMX ---- */

static bool amx_is_granted;

/* Linux lets a process use the tiles only once it has asked for room to save them. */
static void ask_for_amx(void)
{
    enum { BF16 = 1 << 22, TILE = 1 << 24, INT8 = 1 << 25, ALL = BF16 | TILE | INT8 };
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, features;
    amx_is_granted = __get_cpuid_count(7, 0, &a, &b, &c, &features) && (features & ALL) == ALL &&
                     syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

static bool has_amx(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, ask_for_amx);
    return amx_is_granted;
}

#define AMX __attribute__((target("amx-tile,amx-bf16,amx-int8")))

/* Tiles 0 to 3 hold sums, 4 and 5 lines, and 6 and 7 the halves of a panel. */
AMX __attribute__((always_inline)) static inline void add_block(const nd_microtask *task, bool i8,
                                                                int line, int row)
{
    enum { SIDE = 16, PITCH = ND_PANEL_ROWS * sizeof(uint32_t) };
    uint32_t *upper = sums_at(task, line, row), *lower = sums_at(task, line + SIDE, row);
    const uint32_t *panel = panel_at(task, row);
    const nd_stretch *lines = task->lines + line;
    _tile_loadd(0, upper, PITCH);
    _tile_loadd(1, upper + SIDE, PITCH);
    _tile_loadd(2, lower, PITCH);
    _tile_loadd(3, lower + SIDE, PITCH);
    for (int64_t k = 0; k < task->words; k += ND_STEP_WORDS) {
        _tile_stream_loadd(4, lines[0].bytes + k * sizeof(uint32_t), sizeof *lines);
        _tile_loadd(6, panel + k * ND_PANEL_ROWS, PITCH);
        _tile_loadd(7, panel + k * ND_PANEL_ROWS + SIDE, PITCH);
        _tile_stream_loadd(5, lines[SIDE].bytes + k * sizeof(uint32_t), sizeof *lines);
        if (i8) {
            _tile_dpbssd(0, 4, 6);
            _tile_dpbssd(1, 4, 7);
            _tile_dpbssd(2, 5, 6);
            _tile_dpbssd(3, 5, 7);
        } else {
            _tile_dpbf16ps(0, 4, 6);
            _tile_dpbf16ps(1, 4, 7);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
    }
    _tile_stored(0, upper, PITCH);
    _tile_stored(1, upper + SIDE, PITCH);
    _tile_stored(2, lower, PITCH);
    _tile_stored(3, lower + SIDE, PITCH);
}

AMX __attribute__((always_inline)) static inline void add_blocks(const nd_microtask *task, bool i8)
{
    static const struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } eight_full_tiles = {1, .row_bytes = {[0 ... 7] = 64}, {[0 ... 7] = 16}};
    _tile_loadconfig(&eight_full_tiles);
    for (int row = 0; row < task->rows; row += ND_PANEL_ROWS)
        for (int line = 0; line < task->line_count; line += ND_BLOCK_LINES)
            add_block(task, i8, line, row);
    _tile_release();
}

AMX static void amx_bf16(const nd_microtask *task)
{
    add_blocks(task, false);
}

AMX static void amx_i8(const nd_microtask *task)
{
    add_blocks(task, true);
}

#endif

const nd_microkernel nd_microkernels[] = {
#ifdef KNOWS_AMX
    {"AMX", ND_BF16, has_amx, amx_bf16, .fewest_rows = 4},
    {"AMX", ND_I8, has_amx, amx_i8, .fewest_rows = 8},
    {"AVX-512", ND_BF16, has_avx512_bf16, avx512_bf16, .fewest_rows = 5},
#endif
#ifdef __x86_64__
    {"AVX-512", ND_I8, has_avx512_vnni, avx512_i8, .fewest_rows = 96, .flip = 0x80808080},
    {"AVX-512", ND_F32, has_avx512, avx512_f32, .fewest_rows = 10},
    {"AVX2", ND_I16, has_avx2, avx2_i16, .fewest_rows = 24},
    {"AVX2", ND_F32, has_avx2, avx2_f32, .fewest_rows = 32},
#endif
    {"portable", ND_F32, always, portable_f32, .fewest_rows = 16},
    {0},
};

static const nd_microkernel *first_allowed = nd_microkernels;

void nd_allow_microkernels_from(const nd_microkernel *first)
{
    first_allowed = first;
}

const nd_microkernel *nd_best_microkernel(nd_dtype dtype)
{
    for (const nd_microkernel *kernel = first_allowed; kernel->name; kernel++)
        if (kernel->dtype == dtype && kernel->is_supported()) return kernel;
    return NULL;
}
