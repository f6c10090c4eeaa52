#include "clients/cli/options.h"

#include <getopt.h>

#include "common/parse.h"

typedef enum {
    URL,
    CLIENT,
    TOKEN,
    CA_FILE,
    CONNECTIONS,
    HELP,
    VERSION,
    OUTPUT,
    DTYPE,
    UPPER,
    LOWER,
    NO_CHECK,
    JITTER,
    TRIES,
    PRECISION,
    PREFIX,
    PARAMS,
    PAGED,
    STEP,
    PART,
    RANK,
    FORMAT,
    BLOCK_SIZE,
    NESTED,
    ONLY,
    KEEP,
    CONV1D,
    SEPARATOR,
    DECIMAL,
    HEADER,
    LABELS,
    SKIP,
    SUM_DUPLICATES,
    OPTION_COUNT
} option_id;

static const struct {
    const char *name;
    const char *value; /* what it is called in the help; NULL for a switch */
    unsigned group;    /* 0 is for every command */
    const char *help;
    const char *heading; /* of the part of the help that starts here */
} table[OPTION_COUNT] = {
    [URL] = {"url", "URL", 0, "http://HOST:PORT, https://HOST or unix:PATH (NUMD_URL)", "Options"},
    [CLIENT] = {"client", "NAME", 0, "whose buffers to use (NUMD_CLIENT)"},
    [TOKEN] = {"token", "T", 0, "bearer token (NUMD_TOKEN)"},
    [CA_FILE] = {"ca-file", "FILE", 0, "for https, the certificates to trust (NUMD_CA_FILE)"},
    [CONNECTIONS] = {"connections", "N", 0, "connections that share a large tensor (8)"},
    [HELP] = {"help", NULL, 0, "print this help"},
    [VERSION] = {"version", NULL, 0, "print the version"},
    [OUTPUT] = {"output", "FILE", ND_TAKES_OUTPUT, "write the result, by FILE's extension"},
    [DTYPE] = {"dtype", "TYPE", ND_TAKES_DTYPE, "convert to f64, f32, f16, bf16, i64, i32, ..."},
    [UPPER] = {"upper", NULL, ND_TAKES_FACTORING,
               "read only the upper triangle; the factor is upper",
               "For cholesky and solve, and for call with their ops"},
    [LOWER] = {"lower", NULL, ND_TAKES_FACTORING, "read only the lower triangle"},
    [NO_CHECK] = {"no-check", NULL, ND_TAKES_FACTORING,
                  "go on if a matrix is asymmetric, singular or fails"},
    [JITTER] = {"jitter", "X", ND_TAKES_FACTORING, "retry with X, 10 X, ... added to the diagonal"},
    [TRIES] = {"tries", "N", ND_TAKES_FACTORING, "how many such retries (3)"},
    [PRECISION] = {"precision", "P", ND_TAKES_FACTORING, "full (the default) or fast"},
    [PREFIX] = {"prefix", "TEXT", ND_TAKES_PREFIX, "step: what the names in files lack, as in net/",
                "For optimizers"},
    [PARAMS] = {"params", NULL, ND_TAKES_PARAMS, "export: add the parameters"},
    [PAGED] = {"paged", NULL, ND_TAKES_PAGED, "import: keep the state in host memory"},
    [STEP] = {"step", "N", ND_TAKES_CHECKPOINT, "the checkpoint of that step (the newest)",
              "For run export"},
    [PART] = {"part", "NAME", ND_TAKES_CHECKPOINT, "only that part, with its state_dict's keys"},
    [RANK] = {"rank", "R", ND_TAKES_CHECKPOINT, "that rank's checkpoint (the lowest)"},
    [FORMAT] = {"format", "F", ND_TAKES_PACKING, "nf4 (the default) or fp4", "For quantize"},
    [BLOCK_SIZE] = {"block-size", "N", ND_TAKES_PACKING, "elements that share a scale (64)"},
    [NESTED] = {"nested", NULL, ND_TAKES_PACKING, "quantize the scales too"},
    [ONLY] = {"only", "PATTERN", ND_TAKES_PACKING, "quantize just these matrices, as in '*.mlp.*'"},
    [KEEP] = {"keep", "PATTERN", ND_TAKES_PACKING, "leave these as they are; both may be repeated"},
    [CONV1D] = {"conv1d", "yes|no", ND_TAKES_MODEL,
                "whether GPT-2's layers are transposed; dequantize too"},
    [SEPARATOR] = {"separator", "S", ND_TAKES_FILES, "comma, semicolon, tab, space or bar",
                   "For text files, where detection is not enough"},
    [DECIMAL] = {"decimal", "MARK", ND_TAKES_FILES, "point or comma"},
    [HEADER] = {"header", "yes|no", ND_TAKES_FILES, "whether the first row names the columns"},
    [LABELS] = {"labels", "yes|no", ND_TAKES_FILES, "whether the first column names the rows"},
    [SKIP] = {"skip", "N", ND_TAKES_FILES, "leave out the first N lines"},
    [SUM_DUPLICATES] = {"sum-duplicates", NULL, ND_TAKES_FILES,
                        "add up repeated Matrix Market entries"},
};

/* One of the marks in allowed, by its name or as itself. */
static nd_status parse_mark(const char *text, const char *allowed, const char *choices, char *out)
{
    static const struct {
        const char *name;
        char mark;
    } names[] = {{"comma", ','}, {"semicolon", ';'}, {"tab", '\t'}, {"\\t", '\t'},
                 {"space", ' '}, {"bar", '|'},       {"point", '.'}};
    *out = strlen(text) == 1 ? text[0] : '\0';
    for (size_t i = 0; i < ND_COUNT(names); i++)
        if (!strcmp(text, names[i].name)) *out = names[i].mark;
    if (*out && strchr(allowed, *out)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "\"%.60s\" is not %s", text, choices);
}

static nd_status parse_choice(const char *text, nd_choice *out)
{
    bool yes;
    ND_TRY(nd_parse_bool(text, &yes));
    *out = yes ? ND_YES : ND_NO;
    return nd_ok();
}

static nd_status parse_count(const char *text, int64_t least, int64_t most, int64_t *out)
{
    ND_TRY(nd_parse_integer(text, out));
    if (*out >= least && *out <= most) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%.60s is out of range", text);
}

static nd_status parse_format(const char *text, const char **out)
{
    *out = text;
    if (!strcmp(text, "nf4") || !strcmp(text, "fp4")) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "\"%.60s\" is not nf4 or fp4", text);
}

static nd_status parse_block_size(const char *text, int64_t *out)
{
    ND_TRY(nd_parse_integer(text, out));
    if (*out >= 32 && *out <= 4096 && !(*out & (*out - 1))) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "%.60s is not a power of two from 32 to 4096", text);
}

static nd_status add_pattern(const char *text, nd_patterns *out)
{
    if (out->count == ND_COUNT(out->items))
        return nd_fail(ND_BAD_ARGUMENT, "it can be given at most %d times", out->count);
    out->items[out->count++] = text;
    return nd_ok();
}

static nd_status apply(nd_options *o, option_id id, const char *value)
{
    nd_read_options *reading = &o->reading;
    switch (id) {
    case URL: o->url = value; break;
    case CLIENT: o->client = value; break;
    case TOKEN: o->token = value; break;
    case CA_FILE: o->ca_file = value; break;
    case CONNECTIONS: return parse_count(value, 1, 64, &o->connections);
    case HELP: o->help = true; break;
    case VERSION: o->version = true; break;
    case OUTPUT: o->output = strcmp(value, "-") ? value : NULL; break;
    case DTYPE: return nd_dtype_parse(value, &o->dtype);
    case UPPER: o->upper = ND_YES; break;
    case LOWER: o->upper = ND_NO; break;
    case NO_CHECK: o->unchecked = true; break;
    case JITTER: o->jitter = value; return nd_parse_real(value, &(double){0});
    case TRIES: o->tries = value; return nd_parse_integer(value, &(int64_t){0});
    case PRECISION: o->precision = value; break;
    case PREFIX: o->prefix = value; break;
    case PARAMS: o->params = true; break;
    case PAGED: o->paged = true; break;
    case STEP: return parse_count(value, 0, INT64_MAX, &o->step);
    case PART: o->part = value; break;
    case RANK: return parse_count(value, 0, INT64_MAX, &o->rank);
    case FORMAT: return parse_format(value, &o->format);
    case BLOCK_SIZE: return parse_block_size(value, &o->block_size);
    case NESTED: o->nested = true; break;
    case ONLY: return add_pattern(value, &o->only);
    case KEEP: return add_pattern(value, &o->keep);
    case CONV1D: return parse_choice(value, &o->conv1d);
    case SEPARATOR: return parse_mark(value, ",;\t |", table[id].help, &reading->separator);
    case DECIMAL: return parse_mark(value, ".,", table[id].help, &reading->decimal);
    case HEADER: return parse_choice(value, &reading->header);
    case LABELS: return parse_choice(value, &reading->labels);
    case SKIP: return parse_count(value, 0, INT64_MAX, &reading->skip);
    case SUM_DUPLICATES: reading->sum_duplicates = true; break;
    case OPTION_COUNT: break;
    }
    return nd_ok();
}

static nd_status refuse_unknown(const char *word)
{
    if (strncmp(word, "--", 2)) return nd_fail(ND_BAD_REQUEST, "unknown option \"-%c\"", optopt);
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(word + 2, "="), word + 2);
    nd_nearest nearest = {.wanted = name};
    for (int id = 0; id < OPTION_COUNT; id++)
        nd_nearest_offer(&nearest, table[id].name);
    if (!strcmp(nearest.best, name)) return nd_fail(ND_BAD_REQUEST, "--%s takes no value", name);
    return nd_nearest_refuse(&nearest, ND_BAD_REQUEST, "option");
}

nd_status nd_options_parse(int argc, char **argv, nd_options *out)
{
    *out = (nd_options){.dtype = ND_DTYPE_COUNT,
                        .step = NUMD_NEWEST,
                        .rank = NUMD_NO_RANK,
                        .format = "nf4",
                        .block_size = 64};
    struct option known[OPTION_COUNT + 1] = {0};
    for (int id = 0; id < OPTION_COUNT; id++)
        known[id] = (struct option){table[id].name, table[id].value != NULL, NULL, id};

    for (int found; (found = getopt_long(argc, argv, ":ho:", known, NULL)) != -1;) {
        if (found == '?') return refuse_unknown(argv[optind - 1]);
        if (found == ':') return nd_fail(ND_BAD_REQUEST, "%s needs a value", argv[optind - 1]);
        const option_id id = found == 'h' ? HELP : found == 'o' ? OUTPUT : (option_id)found;
        out->given |= UINT64_C(1) << id;
        nd_status st = apply(out, id, optarg);
        nd_status_locate(&st, "--%s", table[id].name);
        if (st.code) return st;
    }
    out->words = argv + optind;
    out->word_count = argc - optind;
    return nd_ok();
}

nd_status nd_options_check(const nd_options *options, const char *command, unsigned groups)
{
    for (int id = 0; id < OPTION_COUNT; id++)
        if (options->given >> id & 1 && table[id].group & ~groups)
            return nd_fail(ND_BAD_REQUEST, "%s does not take --%s", command, table[id].name);
    if (options->given >> UPPER & options->given >> LOWER & 1)
        return nd_fail(ND_BAD_REQUEST, "give --upper or --lower, not both");
    const char *output = options->output;
    if (!output || groups & ND_TAKES_MODEL) return nd_ok();
    const nd_file_kind kind = nd_file_kind_of(output);
    if (kind != ND_FILE_UNKNOWN && kind != ND_FILE_NPZ && kind != ND_FILE_GZIP) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "--output: \"%.200s\" does not end in .npy, .safetensors, .json, .mtx, .csv, "
                   ".tsv or .txt",
                   output);
}

void nd_options_print_help(FILE *out)
{
    for (int id = 0; id < OPTION_COUNT; id++) {
        if (table[id].heading) fprintf(out, "\n%s:\n", table[id].heading);
        char form[40];
        snprintf(form, sizeof form, "%s--%s %s",
                 id == HELP     ? "-h, "
                 : id == OUTPUT ? "-o, "
                                : "",
                 table[id].name, table[id].value ? table[id].value : "");
        fprintf(out, "  %-22s%s\n", form, table[id].help);
    }
}
