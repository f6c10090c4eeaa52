/* run ls, rm and export. */
#include <inttypes.h>

#include "clients/cli/commands.h"
#include "common/parse.h"

/* ---- run ls ---- */

enum { NAME, KIND, RANK, STEP, OWNER, DEVICE, MEMORY, DISK, COLUMNS };

typedef struct {
    nd_text cells; /* row by row, each with a NUL after it */
    int widths[COLUMNS];
    bool has_ranks;
    nd_text errors;
} table;

/* A host's name may hold characters of several bytes. */
static int width_of(const char *text)
{
    int width = 0;
    for (; *text; text++)
        width += (*text & 0xc0) != 0x80;
    return width;
}

static void print_idle(nd_text *cells, double seconds)
{
    static const struct {
        double length;
        const char *name;
    } units[] = {{1, "s"}, {60, "min"}, {3600, "h"}, {86400, "d"}};
    size_t i = 0;
    while (i + 1 < ND_COUNT(units) && seconds >= 2 * units[i + 1].length)
        i++;
    nd_text_print(cells, "idle %.0f %s", seconds / units[i].length, units[i].name);
}

static void print_owner(nd_text *cells, const numd_run_info *run)
{
    if (run->owner_host)
        nd_text_print(cells, "%s:%" PRId64 "%s", run->owner_host, run->owner_process,
                      run->owner_silent ? " (silent)" : "");
    else
        print_idle(cells, run->idle_seconds);
}

static void print_size(nd_text *cells, int64_t bytes)
{
    nd_text_print(cells, "%s", bytes > 0 ? nd_size_show(bytes).text : "-");
}

static void print_cell(nd_text *cells, const numd_run_info *run, int column)
{
    switch (column) {
    case NAME: nd_text_print(cells, "%s", run->name); break;
    case KIND: nd_text_print(cells, "%s", run->is_optimizer ? "optimizer" : "run"); break;
    case RANK:
        if (run->rank == NUMD_NO_RANK)
            nd_text_print(cells, "-");
        else
            nd_text_print(cells, "%" PRId64, run->rank);
        break;
    case STEP: nd_text_print(cells, "%" PRId64, run->step); break;
    case OWNER: print_owner(cells, run); break;
    case DEVICE: print_size(cells, run->device_bytes); break;
    case MEMORY: print_size(cells, run->host_bytes); break;
    default: print_size(cells, run->disk_bytes); break;
    }
}

/* With NULL it adds the headings. */
static void add_row(table *rows, const numd_run_info *run)
{
    static const char *const headings[COLUMNS] = {"NAME",  "KIND",   "RANK",   "STEP",
                                                  "OWNER", "DEVICE", "MEMORY", "DISK"};
    nd_text *cells = &rows->cells;
    for (int column = 0; column < COLUMNS; column++) {
        const size_t start = cells->length;
        if (run)
            print_cell(cells, run, column);
        else
            nd_text_print(cells, "%s", headings[column]);
        nd_text_append(cells, "", 1);
        if (cells->failed) return;
        rows->widths[column] = ND_MAX(rows->widths[column], width_of(cells->data + start));
    }
}

static void note_run(void *context, const numd_run_info *run)
{
    table *rows = context;
    if (!rows->cells.length) add_row(rows, NULL);
    add_row(rows, run);
    rows->has_ranks |= run->rank != NUMD_NO_RANK;
    if (!run->error) return;
    nd_text_print(&rows->errors, "numctl: warning: %s", run->name);
    if (run->rank != NUMD_NO_RANK) nd_text_print(&rows->errors, ", rank %" PRId64, run->rank);
    nd_text_print(&rows->errors, ": %s\n", run->error);
}

static void print_table(const table *rows)
{
    for (size_t at = 0, count = 0; at < rows->cells.length; count++) {
        const char *cell = rows->cells.data + at;
        const size_t column = count % COLUMNS;
        at += strlen(cell) + 1;
        if (column == COLUMNS - 1)
            puts(cell);
        else if (column != RANK || rows->has_ranks)
            printf("%s%*s", cell, rows->widths[column] - width_of(cell) + 2, "");
    }
    fflush(stdout);
    if (rows->errors.length) fputs(rows->errors.data, stderr);
}

nd_status nd_command_run_list(const nd_invocation *run)
{
    table rows = {0};
    nd_status st = nd_outcome(numd_run_list(run->client, note_run, &rows));
    if (!st.code) st = nd_text_status(&rows.cells);
    if (!st.code) st = nd_text_status(&rows.errors);
    if (!st.code) print_table(&rows);
    nd_text_free(&rows.cells);
    nd_text_free(&rows.errors);
    return st;
}

/* ---- run rm ---- */

nd_status nd_command_run_remove(const nd_invocation *run)
{
    for (int i = 0; i < run->operand_count; i++)
        ND_TRY(nd_outcome(numd_run_delete(run->client, run->operands[i])));
    return nd_ok();
}

/* ---- run export ---- */

typedef struct {
    int64_t step;
    size_t omitted_count;
    nd_text first_omitted, sharded; /* quoted, since they may hold anything */
} export_facts;

static void note_fact(void *context, const char *key, const char *value)
{
    export_facts *facts = context;
    if (!strcmp(key, "step")) nd_parse_integer(value, &facts->step);
    if (!strcmp(key, "sharded")) nd_text_string(&facts->sharded, value);
    if (!strcmp(key, "omitted") && !facts->omitted_count++)
        nd_text_quote(&facts->first_omitted, value);
}

static nd_status report_export(const nd_invocation *run, const export_facts *facts)
{
    const char *path = run->operands[1];
    ND_TRY(nd_text_status(&facts->first_omitted));
    ND_TRY(nd_text_status(&facts->sharded));
    if (facts->omitted_count)
        nd_warn("%s lacks %zu frozen tensor%s, such as %s, since checkpoints do not hold those; "
                "load it over the weights that the run started from",
                path, facts->omitted_count, facts->omitted_count > 1 ? "s" : "",
                facts->first_omitted.data);
    if (facts->sharded.length && run->options->rank == NUMD_NO_RANK)
        nd_warn("%s has only the lowest rank's shard of %s; --rank chooses another", path,
                facts->sharded.data);
    printf("exported step %" PRId64 " of %s\n", facts->step, run->operands[0]);
    return nd_ok();
}

/* run ls shows named optimizers too, so people will try to export one. */
static bool is_optimizer(const nd_invocation *run)
{
    numd_optimizer *optimizer;
    const bool found = !numd_optimizer_attach(run->client, run->operands[0], &optimizer);
    numd_optimizer_close(optimizer);
    return found;
}

nd_status nd_command_run_export(const nd_invocation *run)
{
    const nd_options *options = run->options;
    export_facts facts = {0};
    const numd_status status =
        numd_run_export(run->client, run->operands[0], options->rank, options->step, options->part,
                        run->operands[1], note_fact, &facts);
    const bool missing = status == NUMD_REFUSED && !strcmp(numd_error_code(), "not_found");
    nd_status st = nd_outcome(status);
    if (!st.code) st = report_export(run, &facts);
    if (missing && is_optimizer(run))
        st = nd_fail(st.code, "%.400s; for the optimizer of that name, use numctl optimizer export",
                     st.message);
    nd_text_free(&facts.first_omitted);
    nd_text_free(&facts.sharded);
    return st;
}
