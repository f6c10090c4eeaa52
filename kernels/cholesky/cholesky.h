/* Batched Cholesky factorization and what follows from a factor, in f32 and f64.
 *
 * Matrices are row-major and packed one after another. All pointers are the stream's device's,
 * aligned to 256 bytes; in a small call they may be pinned host memory. Sizes may be 0. Work is
 * queued on the stream and not waited for. Outputs and workspace arrive uncleared, and every
 * element of an output is written. The same call gives the same bits, whatever else is running. */
#pragma once

#include "common/dtype.h"
#include "kernels/device/device.h"

ND_BEGIN_C

/* batch matrices of n by n. Only the lower triangle is read, or with upper only the upper one;
 * the other may hold anything, NaN included. A lower factor L has A = L L^T, an upper one U has
 * A = U^T U. */
typedef struct {
    nd_dtype dtype;
    int64_t batch, n;
    bool upper;
} nd_matrices;

/* The factor's other triangle is zero. info is 0 or the order of the first leading minor whose
 * pivot is not a finite positive number; that matrix's whole factor is then NaN. */
typedef struct {
    nd_matrices matrices;
    bool fast; /* allows reduced precision, where a back end has a use for it */
    const void *a;
    void *factor;  /* may be a itself, unless needs_apart says otherwise */
    int32_t *info; /* [batch] */
    /* NULL, or a byte that is set to 1 if any info is not 0, and is otherwise left alone. It gets
     * few enough stores that it can be pinned memory. */
    uint8_t *failed;
} nd_factor_task;

typedef enum {
    ND_SOLVE_FACTOR,     /* T x = b, for the triangle T as it is stored */
    ND_SOLVE_TRANSPOSED, /* T^T x = b */
    ND_SOLVE_CHOLESKY,   /* A x = b, for the A whose factor T is */
} nd_solve_kind;

/* A factor of NaN gives an x of NaN; a zero on its diagonal gives infinities or NaN, and so may a
 * subnormal, which no factorization puts there. */
typedef struct {
    nd_matrices matrices;
    nd_solve_kind kind;
    int64_t columns;    /* b and x are [batch, n, columns] */
    bool shared_factor; /* factor is one matrix, which serves the whole batch */
    const void *factor;
    const void *b;
    void *x;    /* overlaps neither */
    bool mixed; /* the factor is f32, but b, x and all the arithmetic are f64 */
} nd_solve_task;

/* The dtype of b and x. */
static inline nd_dtype nd_solve_dtype(const nd_solve_task *task)
{
    return task->mixed ? ND_F64 : task->matrices.dtype;
}

/* Whether a solve applies the inverse of the lower factor, and then that of its transpose. */
static inline bool nd_solves_forward(const nd_solve_task *task)
{
    return task->kind != (task->matrices.upper ? ND_SOLVE_FACTOR : ND_SOLVE_TRANSPOSED);
}

static inline bool nd_solves_backward(const nd_solve_task *task)
{
    return task->kind != (task->matrices.upper ? ND_SOLVE_TRANSPOSED : ND_SOLVE_FACTOR);
}

/* What the elements of a matrix may be asked to satisfy. properties.h has the exact rules. */
typedef enum {
    ND_FINITE,     /* in the triangle that is read */
    ND_SYMMETRIC,  /* the two triangles agree, but for rounding */
    ND_ZERO_ABOVE, /* the diagonal */
    ND_TRIANGULAR, /* of an element and its mirror image, one is zero */
} nd_property;

/* Looks for elements that violate a property. Each of the last four may be NULL, and an output is
 * written only where there is a violation. */
typedef struct {
    nd_matrices matrices;
    nd_property property;
    const void *data;
    const uint8_t *only; /* [batch]: a matrix with a 0 here is passed over */
    uint8_t *alarm;      /* set to 1, by few enough stores that it can be pinned memory */
    uint8_t *marks;      /* [batch]: set to 1 */
    uint64_t *first;     /* lowered to the element's index in the whole batch */
} nd_inspect_task;

/* An info that no factorization gives: the matrix is singular to working precision. */
enum { ND_SINGULAR_INFO = -1 };

typedef struct {
    uint8_t singular; /* some matrix is */
    uint8_t doubtful; /* some matrix needs another round */
} nd_probe_alarms;

/* One round of the search for factors whose A, scaled to a unit diagonal, has an eigenvalue under a
 * limit; probe.h has the method. A factor that holds a NaN is not singular unless a pivot shows it.
 * All sizes are above 0. */
typedef struct {
    nd_matrices matrices;
    const void *factor;
    double limit;
    int round;               /* from 0 */
    void *scales, *b, *x;    /* [batch, n] each, which one round leaves for the next */
    int32_t *info;           /* [batch], or NULL: a singular matrix gets ND_SINGULAR_INFO */
    nd_probe_alarms *alarms; /* starts as zeros, and can be pinned memory */

    /* Round 0 also does this work on the same factors, which then need not be read again. Either
     * may be NULL. */
    const nd_solve_task *solve; /* whose x gets the bits that it would get alone */
    uint8_t *above;             /* for lower factors: the alarm of a search for ND_ZERO_ABOVE, but
                                   it may also be raised for an element that the rule excuses */
} nd_probe_task;

/* The *_workspace functions give the bytes of scratch memory that a task needs, from its sizes
 * alone. With 0, workspace may be NULL. */
typedef struct {
    /* Whether fast makes any difference. */
    bool (*has_fast_variant)(const nd_matrices *matrices);
    /* Whether factor cannot overwrite a. */
    bool (*needs_apart)(const nd_matrices *matrices);
    size_t (*factor_workspace)(const nd_device *device, const nd_factor_task *task);
    nd_status (*factor)(nd_stream *stream, const nd_factor_task *task, void *workspace);

    size_t (*solve_workspace)(const nd_device *device, const nd_solve_task *task);
    nd_status (*solve)(nd_stream *stream, const nd_solve_task *task, void *workspace);

    /* The inverse of A from its factor: both triangles, exactly symmetric. */
    size_t (*invert_workspace)(const nd_device *device, const nd_matrices *matrices);
    nd_status (*invert)(nd_stream *stream, const nd_matrices *matrices, const void *factor,
                        void *inverse, void *workspace);

    /* log det A = 2 sum log |T_ii|, summed in f64; logdet is [batch] of the factor's dtype. */
    nd_status (*logdet)(nd_stream *stream, const nd_matrices *matrices, const void *factor,
                        void *logdet);

    /* Multiplies every diagonal element by scale and then adds shift, in place. */
    nd_status (*shift_diagonal)(nd_stream *stream, const nd_matrices *matrices, void *a,
                                double scale, double shift);

    /* Sizes are above 0. */
    nd_status (*inspect)(nd_stream *stream, const nd_inspect_task *task);

    /* One workspace serves every round. */
    size_t (*probe_workspace)(const nd_device *device, const nd_probe_task *task);
    nd_status (*probe)(nd_stream *stream, const nd_probe_task *task, void *workspace);
} nd_cholesky_kernels;

extern const nd_cholesky_kernels nd_cholesky_cpu, nd_cholesky_cuda;

static inline const nd_cholesky_kernels *nd_cholesky_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_cholesky_cpu, &nd_cholesky_cuda);
}

ND_END_C
