/* numctl's commands, and what they share. */
#pragma once

#include "clients/cli/options.h"
#include "clients/cli/progress.h"

typedef struct {
    const nd_options *options;
    numd_client *client;
    char **operands; /* as many as the command takes */
    int operand_count;
} nd_invocation;

nd_status nd_command_cholesky(const nd_invocation *run);
nd_status nd_command_solve(const nd_invocation *run);
nd_status nd_command_put(const nd_invocation *run);
nd_status nd_command_get(const nd_invocation *run);
nd_status nd_command_list(const nd_invocation *run);
nd_status nd_command_remove(const nd_invocation *run);
nd_status nd_command_call(const nd_invocation *run);
nd_status nd_command_program(const nd_invocation *run);
nd_status nd_command_quantize(const nd_invocation *run);
nd_status nd_command_dequantize(const nd_invocation *run);
nd_status nd_command_status(const nd_invocation *run);
nd_status nd_command_snapshot(const nd_invocation *run);
nd_status nd_command_step(const nd_invocation *run);
nd_status nd_command_optimizer_define(const nd_invocation *run);
nd_status nd_command_optimizer_show(const nd_invocation *run);
nd_status nd_command_optimizer_list(const nd_invocation *run);
nd_status nd_command_optimizer_remove(const nd_invocation *run);
nd_status nd_command_optimizer_export(const nd_invocation *run);
nd_status nd_command_optimizer_import(const nd_invocation *run);
nd_status nd_command_run_list(const nd_invocation *run);
nd_status nd_command_run_remove(const nd_invocation *run);
nd_status nd_command_run_export(const nd_invocation *run);

/* Whether a command's operands are well formed. A failure is bad usage. */
nd_status nd_command_call_check(const nd_invocation *run);
nd_status nd_command_program_check(const nd_invocation *run);
nd_status nd_command_step_check(const nd_invocation *run);
nd_status nd_command_rewrite_check(const nd_invocation *run);
/* The same for operands that must be KEY=VALUE, from that one on. */
nd_status nd_check_pairs(const nd_invocation *run, int first);

typedef struct {
    char key[512];     /* cut short only where the daemon would refuse it anyway */
    const char *value; /* inside the operand */
} nd_pair;

/* operand has an equals sign. */
nd_pair nd_pair_split(const char *operand);
/* The OUTPUT of a key "store.OUTPUT", or NULL for any other key. */
const char *nd_stored_output(const char *key);
bool nd_pair_is_file(const nd_pair *pair);
/* Adds a store, a buffer, a file's tensor or a scalar. A file is read into *input unless that has
 * data already, and the caller frees it after the call. */
nd_status nd_add_pair(const nd_invocation *run, numd_call *call, const nd_pair *pair,
                      numd_tensor *input);

/* A numd_fact_visitor that prints a line. */
void nd_print_fact(void *context, const char *key, const char *value);

/* Reads FILE, or the one tensor that FILE:NAME picks, and applies --dtype. The caller clears *out
 * whatever the outcome. */
nd_status nd_load_file(const nd_invocation *run, const char *operand, nd_read_options reading,
                       nd_tensor_list *out);

/* Reads an op's input: a file's only tensor, or else the one named key. The caller frees *out
 * whatever the outcome. */
nd_status nd_load_input(const nd_invocation *run, const char *operand, const char *key,
                        nd_read_options reading, numd_tensor *out);

/* The key of a linear-algebra op's matrix, or NULL for another op, which may have an "a" too. */
const char *nd_matrix_key(const char *op);
/* How to read the matrix of that key. Its labels go to *labels, which the caller clears. */
nd_read_options nd_matrix_reading(const nd_invocation *run, const char *key, bool beside_right_side,
                                  nd_labels *labels);
/* Reads b as nd_load_input does, and puts its rows in the order of the matrix's labels. The matrix
 * is {0} if no file gave it. The caller frees *b and clears *labels whatever the outcome. */
nd_status nd_load_right_side(const nd_invocation *run, const char *operand, const char *name,
                             const numd_tensor *matrix, const nd_labels *matrix_labels,
                             numd_tensor *b, nd_labels *labels);

/* What a linear-algebra op reads from files. A tensor that no file gave has no data. */
typedef struct {
    numd_tensor matrix, b;
    nd_labels labels; /* of the solution */
} nd_system;

/* Reads the matrix, whose key is "a" or "factor", and b, and puts b's rows in the order of the
 * matrix's labels. Either operand may be NULL. The caller frees *out whatever the outcome. */
nd_status nd_system_load(const nd_invocation *run, const char *key, const char *matrix,
                         const char *b, nd_system *out);
void nd_system_free(nd_system *system);
/* Adds the arguments that --upper, --no-check and the like stand for. */
void nd_add_factoring_options(const nd_options *options, numd_call *call);

/* Whether operand, by its form, names a file rather than a scalar. */
bool nd_names_file(const char *operand);

/* To -o's file, or else printed. labels are the first tensor's, or NULL. */
nd_status nd_deliver(const nd_invocation *run, const nd_encoder_tensor *tensors, size_t count,
                     const nd_labels *labels);
/* The same for all that a call returned. */
nd_status nd_deliver_outputs(const nd_invocation *run, const numd_call *call,
                             const nd_labels *labels);

#define nd_warn(format, ...) fprintf(stderr, "numctl: warning: " format "\n", __VA_ARGS__)
