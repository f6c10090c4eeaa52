/* What a buffer's version has proved, so that it is not checked again. */
#pragma once

#include "kernels/cholesky/cholesky.h"
#include "server/engine/operand.h"

typedef enum {
    ND_PROVED_FINITE,
    ND_PROVED_UNAMBIGUOUS, /* each matrix is symmetric, or zero above the diagonal */
    ND_PROVED_ZERO_ABOVE,
    ND_PROVED_TRIANGULAR,
    ND_PROVED_REGULAR_MATRIX,      /* not singular */
    ND_PROVED_REGULAR_FAST_MATRIX, /* so far from it that a fast factor shows that */
    ND_PROVED_REGULAR_FACTOR,      /* the factor of a matrix that is not singular */
    ND_PROVED_REGULAR_TRIANGLE,
    ND_PROOF_COUNT
} nd_proof;

/* A proof holds for one triangle and one dtype to compute in. A verdict near its limit could differ
 * in another, and a call's outcome must not depend on the calls before it. */
static inline uint32_t nd_proof_bit(nd_proof proof, const nd_matrices *matrices)
{
    _Static_assert(4 * ND_PROOF_COUNT <= 32, "the bits fit a buffer's proofs");
    return 1u << (4 * proof + 2 * matrices->upper + (matrices->dtype == ND_F64));
}

static inline bool nd_is_proved(const nd_value *value, nd_proof proof, const nd_matrices *matrices)
{
    return value->proofs && *value->proofs & nd_proof_bit(proof, matrices);
}

/* For a check that has been queued: the proof is recorded if the call raises no alarm. */
static inline void nd_expect_proof(nd_value *value, nd_proof proof, const nd_matrices *matrices)
{
    value->proving |= nd_proof_bit(proof, matrices);
}

static inline void nd_record_proof(const nd_value *value, nd_proof proof,
                                   const nd_matrices *matrices)
{
    if (value->proofs) *value->proofs |= nd_proof_bit(proof, matrices);
}
