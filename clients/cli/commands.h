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

/* Whether a command's operands are well formed. A failure is bad usage. */
nd_status nd_command_call_check(const nd_invocation *run);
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

#define nd_warn(format, ...) fprintf(stderr, "numctl: warning: " format "\n", __VA_ARGS__)
