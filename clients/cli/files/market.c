#include "clients/cli/files/market.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "clients/cli/files/cell.h"
#include "common/parse.h"

enum { MOST_WORDS = 5 };

typedef struct {
    const nd_read_options *options;
    nd_span rest;
    nd_line line;
    nd_span words[MOST_WORDS];
    size_t word_count; /* of the line, which may have more than words holds */

    bool coordinate, pattern;
    int mirror; /* entry (j, i) is this times (i, j); 0 for a general matrix */
    int64_t rows, columns, entries;
    double *values;
    uint8_t *listed; /* coordinate files: a bit for each position that has had an entry */
} reader;

#define refuse(r, format, ...)                                                                     \
    nd_fail(ND_BAD_REQUEST, "line %zu: " format, (r)->line.number, ##__VA_ARGS__)
#define IS_ONE_OF(word, ...) nd_span_is_one_of(word, (const char *const[]){__VA_ARGS__, NULL})

/* Moves to the next line that has words and is no comment. The banner passes for none. */
static bool next_line(reader *r, bool banner)
{
    while (nd_line_next(&r->rest, &r->line)) {
        nd_span rest = r->line.text;
        r->word_count = 0;
        for (nd_field field; nd_field_next(&rest, ' ', &field); r->word_count++) {
            if (!banner && !field.quoted && strchr("%#", *field.text.start)) break;
            if (r->word_count < MOST_WORDS) r->words[r->word_count] = field.text;
        }
        if (r->word_count) return true;
    }
    return false;
}

static bool find_banner(reader *r)
{
    while (next_line(r, true)) {
        if (IS_ONE_OF(r->words[0], "%%MatrixMarket", "%MatrixMarket")) return true;
        if (!strchr("%#", *r->words[0].start)) break;
    }
    return false;
}

bool nd_market_recognize(nd_span text)
{
    reader r = {.rest = text};
    return find_banner(&r);
}

static nd_status read_banner(reader *r)
{
    if (!find_banner(r) || r->word_count != 5 || !IS_ONE_OF(r->words[1], "matrix"))
        return nd_fail(ND_BAD_REQUEST,
                       "line %zu: a Matrix Market file starts with a line like "
                       "\"%%%%MatrixMarket matrix coordinate real general\"",
                       ND_MAX(r->line.number, 1));
    const nd_span format = r->words[2], field = r->words[3], symmetry = r->words[4];
    r->coordinate = IS_ONE_OF(format, "coordinate");
    if (!r->coordinate && !IS_ONE_OF(format, "array"))
        return refuse(r, "\"%.*s\" is neither coordinate nor array", ND_SPAN_TEXT(format));
    r->pattern = r->coordinate && IS_ONE_OF(field, "pattern");
    if (!r->pattern && !IS_ONE_OF(field, "real", "double", "integer", "unsigned-integer"))
        return refuse(r,
                      "the values are \"%.*s\"; they can be real, integer or a coordinate pattern",
                      ND_SPAN_TEXT(field));
    r->mirror =
        IS_ONE_OF(symmetry, "symmetric", "hermitian") - IS_ONE_OF(symmetry, "skew-symmetric");
    if (!r->mirror && !IS_ONE_OF(symmetry, "general"))
        return refuse(r, "\"%.*s\" is not general, symmetric or skew-symmetric",
                      ND_SPAN_TEXT(symmetry));
    return nd_ok();
}

static nd_status read_size(reader *r)
{
    if (!next_line(r, false)) return refuse(r, "the file ends before the matrix's size");
    if (r->word_count != 2u + r->coordinate || !nd_cell_read_count(r->words[0], &r->rows) ||
        !nd_cell_read_count(r->words[1], &r->columns) ||
        (r->coordinate && !nd_cell_read_count(r->words[2], &r->entries)))
        return refuse(r, "\"%.*s\" is not the size, which is \"ROWS COLUMNS%s\"",
                      ND_SPAN_TEXT(r->line.text), r->coordinate ? " ENTRIES" : "");
    if (r->mirror && r->rows != r->columns)
        return refuse(r, "a matrix with a symmetry is square, not %" PRId64 " by %" PRId64, r->rows,
                      r->columns);

    const double memory = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    if (sizeof(double) * (double)ND_MAX(r->rows, 1) * (double)ND_MAX(r->columns, 1) > memory)
        return refuse(r, "a dense %" PRId64 " by %" PRId64 " matrix is more than this host's %s",
                      r->rows, r->columns, nd_size_show((uint64_t)memory).text);
    if (!r->coordinate)
        r->entries = r->mirror ? r->rows * (r->rows + r->mirror) / 2 : r->rows * r->columns;
    return nd_ok();
}

/* Moves to the line of that entry, and reads the value that is its last word. */
static nd_status next_entry(reader *r, int64_t entry, double *value)
{
    if (!next_line(r, false))
        return refuse(r, "the file ends after %" PRId64 " of its %" PRId64 " entries", entry,
                      r->entries);
    const char *form = r->pattern ? "ROW COLUMN" : r->coordinate ? "ROW COLUMN VALUE" : "VALUE";
    if (r->word_count != 2u * r->coordinate + !r->pattern)
        return refuse(r, "\"%.*s\" is not an entry, which is \"%s\"", ND_SPAN_TEXT(r->line.text),
                      form);
    *value = 1;
    if (r->pattern) return nd_ok();

    const nd_span word = r->words[r->word_count - 1];
    const char decimal = r->options->decimal ? r->options->decimal : '.';
    if (!r->options->decimal && memchr(word.start, ',', nd_span_length(word)))
        return refuse(r, "\"%.*s\" has a comma; if that is a decimal mark, say --decimal comma",
                      ND_SPAN_TEXT(word));
    if (nd_cell_read(word, decimal, value)) return nd_ok();
    return refuse(r, "\"%.*s\" is not a number that f64 holds", ND_SPAN_TEXT(word));
}

static void set(reader *r, int64_t row, int64_t column, double value)
{
    if (r->mirror) r->values[column * r->columns + row] = r->mirror * value;
    r->values[row * r->columns + column] = value;
}

/* Column by column; with a symmetry, only from the diagonal down, or from below it. */
static nd_status read_array(reader *r)
{
    int64_t entry = 0;
    for (int64_t column = 0; entry < r->entries; column++) {
        for (int64_t row = r->mirror ? column + (r->mirror < 0) : 0; row < r->rows; row++) {
            double value;
            ND_TRY(next_entry(r, entry++, &value));
            set(r, row, column, value);
        }
    }
    return nd_ok();
}

static bool is_listed(const reader *r, int64_t at)
{
    return r->listed[at / 8] >> at % 8 & 1;
}

static nd_status place(reader *r, int64_t row, int64_t column, double value)
{
    const int64_t at = row * r->columns + column;
    const bool again = is_listed(r, at);
    const bool mirrored = r->mirror && !again && is_listed(r, column * r->columns + row);
    r->listed[at / 8] |= 1 << at % 8;

    if (r->mirror < 0 && row == column && value != 0)
        return refuse(r, "a skew-symmetric matrix has only zeros on its diagonal");
    if (r->options->sum_duplicates)
        value += r->values[at];
    else if (again || (mirrored && value != r->values[at]))
        return refuse(r, "entry (%" PRId64 ", %" PRId64 ") %s; to add them, say --sum-duplicates",
                      row + 1, column + 1,
                      again ? "is listed twice" : "differs from its mirror image, listed earlier");
    set(r, row, column, value);
    return nd_ok();
}

static nd_status read_coordinates(reader *r)
{
    for (int64_t entry = 0; entry < r->entries; entry++) {
        double value;
        int64_t row, column;
        ND_TRY(next_entry(r, entry, &value));
        if (!nd_cell_read_count(r->words[0], &row) || !nd_cell_read_count(r->words[1], &column) ||
            row < 1 || row > r->rows || column < 1 || column > r->columns)
            return refuse(r,
                          "(%.*s, %.*s) is outside the matrix, which runs from (1, 1) to (%" PRId64
                          ", %" PRId64 ")",
                          ND_SPAN_TEXT(r->words[0]), ND_SPAN_TEXT(r->words[1]), r->rows,
                          r->columns);
        ND_TRY(place(r, row - 1, column - 1, value));
    }
    return nd_ok();
}

nd_status nd_market_read(nd_span text, const nd_read_options *options, numd_tensor *out)
{
    reader r = {.options = options, .rest = text};
    while (r.line.number < (size_t)options->skip && nd_line_next(&r.rest, &r.line))
        continue;
    ND_TRY(read_banner(&r));
    ND_TRY(read_size(&r));
    *out = (numd_tensor){NUMD_F64, 2, {r.rows, r.columns}};
    if (numd_tensor_alloc(out)) return nd_no_host_memory();
    r.values = memset(out->data, 0, numd_tensor_bytes(out));

    r.listed = calloc(r.rows * r.columns / 8 + 1, 1);
    if (!r.listed) return nd_no_host_memory();
    const nd_status st = r.coordinate ? read_coordinates(&r) : read_array(&r);
    free(r.listed);
    if (st.code || !next_line(&r, false)) return st;
    return refuse(&r, "there is more than the %" PRId64 " entries that the size calls for",
                  r.entries);
}
