/* Holds a factorization to the promises of its mode. */
#pragma once

#include "tests/unit/cholesky/rig.h"

/* A batch that cycles through a few distinct matrices, with the reference's view of each. */
typedef struct {
    int64_t n, batch, distinct;
    double *a;      /* [batch, n, n] */
    int32_t *info;  /* [distinct] */
    double *logdet; /* [distinct] */
    bool judge_logdet;
} problem;

/* The caller fills the first distinct matrices of a, and then calls problem_finish. */
problem problem_start(int64_t n, int64_t batch, int64_t distinct);
void problem_finish(problem *p);
void problem_free(problem *p);

/* Factors p as r->matrices and run_factor's options say, and checks all that comes back. */
void check_factor(rig *r, const problem *p, int options);
