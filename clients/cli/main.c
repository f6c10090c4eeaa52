/* numctl: numd from the command line. */
#include <errno.h>
#include <limits.h>
#include <locale.h>

#include "clients/c/draft.h"
#include "clients/cli/commands.h"
#include "clients/cli/progress.h"

enum { EXIT_DONE, EXIT_FAILED, EXIT_USAGE };

#define COMPUTES (ND_TAKES_FILES | ND_TAKES_DTYPE | ND_TAKES_OUTPUT)

typedef struct {
    const char *name, *operands; /* a name is one word or two */
    int fewest, most;
    unsigned groups; /* of options */
    nd_status (*run)(const nd_invocation *run);
    const char *help;
    nd_status (*check)(const nd_invocation *run); /* of its operands, or NULL */
} command;

static const command commands[] = {
    {"cholesky", "FILE", 1, 1, COMPUTES | ND_TAKES_FACTORING, nd_command_cholesky,
     "factor a matrix or a batch, and print its log det"},
    {"solve", "A B", 2, 2, COMPUTES | ND_TAKES_FACTORING, nd_command_solve,
     "solve A x = B for a positive definite A"},
    {"put", "NAME FILE", 2, 2, ND_TAKES_FILES | ND_TAKES_DTYPE, nd_command_put,
     "store a tensor as a buffer, or several as NAME/TENSOR"},
    {"get", "NAME", 1, 1, ND_TAKES_OUTPUT | ND_TAKES_DTYPE, nd_command_get,
     "fetch a buffer, or with NAME/ all of those under it"},
    {"ls", "[PREFIX]", 0, 1, 0, nd_command_list, "list buffers"},
    {"rm", "NAME...", 1, INT_MAX, 0, nd_command_remove, "delete buffers"},
    {"call", "OP KEY=VALUE...", 1, INT_MAX, COMPUTES | ND_TAKES_FACTORING, nd_command_call,
     "call any op; a value is a file, @BUFFER or a scalar", nd_command_call_check},
    {"program", "FILE [NAME=VALUE...]", 1, INT_MAX, COMPUTES, nd_command_program,
     "run several ops in one request; a pair gives an input", nd_command_program_check},
    {"quantize", "FOLDER -o FOLDER", 1, 1, ND_TAKES_OUTPUT | ND_TAKES_PACKING | ND_TAKES_MODEL,
     nd_command_quantize, "store a model's linear layers in four bits", nd_command_rewrite_check},
    {"dequantize", "FOLDER -o FOLDER", 1, 1, ND_TAKES_OUTPUT | ND_TAKES_DTYPE | ND_TAKES_MODEL,
     nd_command_dequantize, "turn its four-bit and int8 layers back into floats",
     nd_command_rewrite_check},
    {"step", "NAME [FILE] [KEY=VALUE...]", 1, INT_MAX, COMPUTES | ND_TAKES_PREFIX, nd_command_step,
     "step an optimizer, with FILE's gradients or each P.grad", nd_command_step_check},
    {"optimizer define", "NAME ALGORITHM WORD...", 3, INT_MAX, 0, nd_command_optimizer_define,
     "a word is BUFFER, PREFIX/, KEY=VALUE, or + to start a group"},
    {"optimizer show", "NAME", 1, 1, 0, nd_command_optimizer_show, "show its definition and step"},
    {"optimizer ls", "", 0, 0, 0, nd_command_optimizer_list, "list optimizers"},
    {"optimizer rm", "NAME...", 1, INT_MAX, 0, nd_command_optimizer_remove,
     "delete optimizers, and keep their parameters"},
    {"optimizer export", "NAME FILE", 2, 2, ND_TAKES_PARAMS, nd_command_optimizer_export,
     "save its state as safetensors"},
    {"optimizer import", "NAME FILE", 2, 2, ND_TAKES_PAGED, nd_command_optimizer_import,
     "restore it, or create it, from such a file"},
    {"run ls", "", 0, 0, 0, nd_command_run_list, "list training runs and named optimizers"},
    {"run rm", "NAME...", 1, INT_MAX, 0, nd_command_run_remove,
     "free a run, or a named optimizer with its buffers"},
    {"run export", "NAME FILE", 2, 2, ND_TAKES_CHECKPOINT, nd_command_run_export,
     "save one of its checkpoints as safetensors"},
    {"snapshot", "", 0, 0, 0, nd_command_snapshot,
     "have the daemon save all that the client holds"},
    {"status", "", 0, 0, 0, nd_command_status, "show the daemon's version, device and memory"},
};

static void print_command(FILE *out, const command *c)
{
    enum { HELP_COLUMN = 24 };
    const int used = fprintf(out, "  %s %s", c->name, c->operands);
    const bool fits = used < HELP_COLUMN;
    fprintf(out, "%s%*s%s\n", fits ? "" : "\n", HELP_COLUMN - (fits ? used : 0), "", c->help);
}

static void print_help(FILE *out)
{
    fputs("Usage: numctl [OPTION...] COMMAND [OPERAND...]\n\nCommands:\n", out);
    for (const command *c = commands; c < commands + ND_COUNT(commands); c++)
        print_command(out, c);
    nd_options_print_help(out);
    fputs("\nFiles are .npy, .npz, .safetensors, .json, Matrix Market .mtx and delimited text\n"
          "(.csv, .tsv, .txt), gzipped or not. FILE:NAME picks one of several tensors, and\n"
          "- is standard input. quantize and dequantize take a Hugging Face model's folder,\n"
          "or one .safetensors file with -o FILE.\n"
          "A program's FILE is JSON with \"calls\" and \"return\", or safetensors with that\n"
          "JSON in its metadata as \"numd\". Its inputs are given as those of call are, and\n"
          "replace FILE's own. store.VALUE=NAME keeps a value, and ttl=SECONDS expires it.\n"
          "Without -o the result is printed. The default URL is http://127.0.0.1:7878.\n"
          "Exit status: 0, 1 for a failed request or an unreadable file, 2 for bad usage.\n"
          "\nExamples:\n"
          "  numctl cholesky covariance.csv -o factor.npy\n"
          "  numctl call cholesky a=kernel.npy store.factor=L\n"
          "  numctl call cholesky_solve factor=@L b=b.csv -o x.csv\n"
          "  numctl program solve.json a=kernel.npy b=b.csv -o x.csv\n"
          "  numctl quantize distilgpt2/ -o distilgpt2-nf4/ --nested\n"
          "  numctl optimizer define opt adamw w lr=1e-3 + b weight_decay=0\n"
          "  numctl step opt grads.safetensors clip_norm=1\n"
          "  numctl run export run1 model.safetensors --part model\n",
          out);
}

/* Gives the words that may follow first in a command's name, as "ls|rm", and whether there are any.
 */
static bool list_second_words(const char *first, char *out, size_t capacity)
{
    const size_t length = strlen(first);
    size_t used = 0;
    for (const command *c = commands; c < commands + ND_COUNT(commands) && used < capacity; c++)
        if (!strncmp(c->name, first, length) && c->name[length] == ' ')
            used += snprintf(out + used, capacity - used, "%s%s", used ? "|" : "",
                             c->name + length + 1);
    return used > 0;
}

/* Also finds run's operands. */
static nd_status find_command(nd_invocation *run, const command **out)
{
    char **words = run->options->words, name[128], seconds[128];
    const int taken = list_second_words(words[0], seconds, sizeof seconds) ? 2 : 1;
    if (run->options->word_count < taken)
        return nd_fail(ND_BAD_REQUEST, "usage: numctl %s %s", words[0], seconds);
    snprintf(name, sizeof name, "%s%s%s", words[0], taken > 1 ? " " : "",
             taken > 1 ? words[1] : "");
    run->operands = words + taken;
    run->operand_count = run->options->word_count - taken;

    nd_nearest nearest = {.wanted = name};
    for (const command *c = commands; c < commands + ND_COUNT(commands); c++) {
        nd_nearest_offer(&nearest, c->name);
        if (strcmp(c->name, nearest.wanted)) continue;
        *out = c;
        if (run->operand_count < c->fewest || run->operand_count > c->most)
            return nd_fail(ND_BAD_REQUEST, "usage: numctl %s %s", c->name, c->operands);
        ND_TRY(nd_options_check(run->options, c->name, c->groups));
        return c->check ? c->check(run) : nd_ok();
    }
    return nd_nearest_refuse(&nearest, ND_BAD_REQUEST, "command");
}

static int finish(nd_status st, int failure)
{
    if (!st.code && (fflush(stdout) || ferror(stdout)))
        st = nd_fail(ND_INTERNAL, "cannot print the result: %s", strerror(errno));
    if (!st.code) return EXIT_DONE;
    fprintf(stderr, "numctl: %s\n%s", st.message,
            failure == EXIT_USAGE ? "See numctl --help.\n" : "");
    return failure;
}

/* This comes before the work, which may take long, store buffers or take a step. */
static nd_status check_writable(const char *path)
{
    nd_draft draft;
    nd_status st = nd_draft_open(path, &draft);
    if (!st.code) nd_draft_discard(&draft);
    nd_status_locate(&st, "cannot write %s", path);
    return st;
}

static int run_command(const nd_options *options)
{
    nd_invocation run = {.options = options};
    const command *found = NULL;
    nd_status st = find_command(&run, &found);
    if (!st.code)
        st = nd_outcome(numd_open(options->url, options->client, options->token, &run.client));
    if (st.code || !found) return finish(st, EXIT_USAGE);

    if (options->connections)
        st = nd_outcome(numd_set_connections(run.client, (int)options->connections));
    if (!st.code && options->ca_file)
        st = nd_outcome(numd_set_ca_file(run.client, options->ca_file));
    if (!st.code && options->output && !(found->groups & ND_TAKES_MODEL))
        st = check_writable(options->output);
    nd_progress_watch(run.client);
    if (!st.code) st = found->run(&run);
    numd_close(run.client);
    return finish(st, EXIT_FAILED);
}

int main(int argc, char **argv)
{
    /* libarchive gives the names of an .npz file's arrays in the locale's encoding. */
    setlocale(LC_CTYPE, "C.UTF-8");
    nd_options options;
    const nd_status st = nd_options_parse(argc, argv, &options);
    if (st.code) return finish(st, EXIT_USAGE);
    if (options.help || (options.word_count && !strcmp(options.words[0], "help"))) {
        print_help(stdout);
    } else if (options.version) {
        printf("numctl %s\n", ND_VERSION);
    } else if (options.word_count) {
        return run_command(&options);
    } else {
        print_help(stderr);
        return EXIT_USAGE;
    }
    return finish(nd_ok(), EXIT_FAILED);
}
