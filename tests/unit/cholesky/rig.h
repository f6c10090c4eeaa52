/* Runs the Cholesky kernels of the back end under test on host arrays of doubles.
 *
 * Outputs and workspace are poisoned first. Afterwards the guard zone behind each must be intact
 * and the inputs unchanged. A fault is printed and counted, so one does not hide the next. */
#pragma once

#include "kernels/cholesky/cholesky.h"
#include "tests/support/rig.h"

/* One thread's way to the device, and the case that it is working on. */
typedef struct {
    nd_stream *stream;
    bool pinned; /* arrays go in pinned host memory */
    nd_matrices matrices;
    char label[96]; /* whatever else names the case */
} rig;

/* A program calls this before its cases. A first argument picks cases by name or pattern. */
void rig_configure(int argc, char **argv);

/* A Hopper card has kernels of its own. This lists a case that runs again, there, on the ones that
 * other cards use. */
#define rig_portable_test(test)                                                                    \
    {                                                                                              \
#test "_portably", rig_run_portably, NULL, rig_end_portably, &(rig_case)                   \
        {                                                                                          \
            test                                                                                   \
        }                                                                                          \
    }
typedef struct {
    void (*run)(void **state);
} rig_case;
void rig_run_portably(void **state);
int rig_end_portably(void **state);

rig rig_open(void);
void rig_close(rig *r);
void rig_name_case(rig *r, nd_matrices matrices, const char *format, ...) ND_PRINTF(3);

/* Any thread may complain. Write a comparison so that NaN makes it false. */
bool rig_expect(const rig *r, bool holds, const char *format, ...) ND_PRINTF(3);
/* Ends a cmocka case: fails it if anything was not as expected. */
void rig_verdict(void);

/* Calls run for each index, on several streams at once where the host would be the bottleneck. */
void rig_sweep(size_t count, void (*run)(rig *r, const void *plan, size_t index), const void *plan);

/* Ends the program on a failure, since no later case could be trusted. */
void rig_require(const rig *r, nd_status st);

/* IN_PLACE is passed over where the kernels need the factor apart. */
enum { OUT_OF_PLACE = 0, IN_PLACE = 1, FAST = 2 };

/* Each works on r->matrices. Inputs are whole matrices whose values the dtype holds exactly; the
 * triangle that is not to be read goes to the device as NaN. The caller frees the result. */
double *run_factor(rig *r, int options, const double *a, int32_t *info);
double *run_solve(rig *r, nd_solve_task task, const double *factor, const double *b);
double *run_invert(rig *r, const double *factor);
double *run_logdet(rig *r, const double *factor);
/* Sends both triangles. */
double *run_shift(rig *r, const double *a, double shift);
