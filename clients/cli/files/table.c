#include "clients/cli/files/table.h"

#include <stdlib.h>

/* Nothing but separators and empty quotes, as a spreadsheet writes an empty row; or a rule or a
 * fence of Markdown's. */
static bool is_blank(nd_span text)
{
    /* Alone on a line, these stand for a missing value. */
    if (nd_span_length(text) == 2 && nd_span_starts_with(text, "\"\"")) return false;
    if (nd_span_starts_with(text, "```")) return true;
    size_t strokes = 0;
    for (const char *at = text.start; at < text.end; at++) {
        if (!strchr(",;|\t \"-=+:", *at)) return false;
        strokes += strchr("-=+:", *at) != NULL;
    }
    return strokes == 0 || memmem(text.start, nd_span_length(text), "---", 3) ||
           nd_span_starts_with(text, "===");
}

/* Excel's "sep=;" line, which it may put in quotes. 0 if this is none. */
static char declared_separator(nd_span text)
{
    text.start += *text.start == '"';
    return nd_span_starts_with(text, "sep=") && nd_span_length(text) > 4 ? text.start[4] : 0;
}

static nd_status collect_lines(nd_table *table)
{
    nd_span text = table->text;
    size_t capacity = 0;
    for (nd_line line = {0}; nd_line_next(&text, &line);) {
        if (line.number <= (size_t)table->options->skip || is_blank(nd_span_trim(line.text)))
            continue;
        if (table->line_count == 0 && declared_separator(line.text)) {
            if (!table->separator) table->separator = declared_separator(line.text);
            continue;
        }
        if (table->line_count == capacity) {
            capacity = ND_MAX(2 * capacity, 64);
            nd_line *grown = reallocarray(table->lines, capacity, sizeof *grown);
            if (!grown) return nd_no_host_memory();
            table->lines = grown;
        }
        table->lines[table->line_count++] = line;
    }
    if (table->line_count && !table->separator) nd_table_find_separator(table);
    nd_table_drop_comments(table);
    return table->line_count ? nd_ok() : nd_fail(ND_BAD_REQUEST, "the file holds no numbers");
}

static nd_status refuse_width(const nd_table *table, size_t line)
{
    const nd_row row = nd_table_row(table, line);
    const bool empty_end = row.width < table->width && row.fields > row.width;
    const char *remedy = "";
    if (table->separator == ',' && ND_MAX(row.fields, table->width) == 2 && !empty_end &&
        !table->labelled)
        remedy = "; if the commas are decimal marks, say --decimal comma";
    else if (line == table->first && !table->has_header)
        remedy = "; if it is not data, --skip N leaves out the first N lines";
    if (empty_end)
        return nd_table_refuse(table, line, "field %zu is empty%s", table->margin + row.width + 1,
                               remedy);
    return nd_table_refuse(table, line, "this row has %zu field%s, but others have %zu%s",
                           row.width, row.width == 1 ? "" : "s", table->width, remedy);
}

/* What the user can say if a field that is no number is not meant to be one. */
static const char *remedy_for(const nd_table *table, size_t line, size_t column, nd_span text)
{
    const bool empty = !nd_span_length(text);
    if (empty && column > 0 && table->separator == '\t')
        return "; if the tabs only align columns, say --separator space";
    if (line == table->first && !table->has_header)
        return "; if this line is a header, say --header yes";
    if (!empty && column == 0 && table->width > 1 && !nd_cell_resembles_number(text))
        return "; if it is the row's label, say --labels yes";
    return "";
}

static nd_status refuse_field(const nd_table *table, size_t line, size_t column, nd_span text)
{
    const size_t number = table->margin + column + 1;
    const char *mark = table->decimal == '.' ? "point" : "comma";
    const char *remedy = remedy_for(table, line, column, text);
    if (!nd_span_length(text))
        return nd_table_refuse(table, line, "field %zu is empty%s", number, remedy);
    if (nd_cell_fits(text, table->decimal))
        return nd_table_refuse(table, line, "%.*s is too large for f64", ND_SPAN_TEXT(text));
    if (nd_cell_is_number(text) && table->decimal_line)
        return nd_table_refuse(table, line, "\"%.*s\" does not have the decimal %s of line %zu",
                               ND_SPAN_TEXT(text), mark, table->decimal_line);
    if (nd_cell_is_number(text))
        return nd_table_refuse(table, line, "\"%.*s\" does not have the decimal %s of --decimal",
                               ND_SPAN_TEXT(text), mark);
    return nd_table_refuse(table, line, "field %zu, \"%.*s\", is not a number%s", number,
                           ND_SPAN_TEXT(text), remedy);
}

/* The part of a square table that has values, if the rest is blank. */
typedef enum { WHOLE, LOWER, UPPER } triangle;

/* Whether that row and column of numbers is in the part. */
static bool holds(triangle part, size_t row, size_t column)
{
    return part == WHOLE || (part == LOWER ? column <= row : column >= row);
}

static bool fills_exactly(const nd_table *table, triangle part)
{
    const size_t n = nd_table_row_count(table);
    for (size_t row = 0; row < n; row++) {
        nd_span rest = nd_table_fields(table, table->first + row);
        nd_field field;
        if (table->labelled) nd_field_next(&rest, table->separator, &field);
        for (size_t column = 0;; column++) {
            const bool more = nd_field_next(&rest, table->separator, &field);
            if ((more && nd_span_length(field.text)) != (column < n && holds(part, row, column)))
                return false;
            if (!more && column >= n) break;
        }
    }
    return true;
}

static triangle find_triangle(const nd_table *table)
{
    const size_t n = nd_table_row_count(table);
    if (n < 2 || n != table->width - table->labelled) return WHOLE;
    return fills_exactly(table, LOWER) ? LOWER : fills_exactly(table, UPPER) ? UPPER : WHOLE;
}

/* With values NULL it only counts the fields. */
static nd_status read_row(const nd_table *table, size_t line, triangle part, double *values)
{
    nd_span rest = nd_table_fields(table, line);
    nd_field field;
    size_t width = 0;
    for (size_t i = 0; nd_field_next(&rest, table->separator, &field); i++) {
        if (nd_span_length(field.text)) width = i + 1;
        if (!values || i < table->labelled || i >= table->width) continue;
        const size_t column = i - table->labelled;
        if (holds(part, line - table->first, column) &&
            !nd_cell_read(field.text, table->decimal, &values[column]))
            return refuse_field(table, line, i, field.text);
    }
    return width == table->width || part != WHOLE ? nd_ok() : refuse_width(table, line);
}

static nd_status read_rows(const nd_table *table, numd_tensor *out)
{
    const size_t rows = nd_table_row_count(table), columns = table->width - table->labelled;
    const triangle part = find_triangle(table);
    if (part != WHOLE && !table->options->square)
        return nd_table_refuse(table, table->first + (part == UPPER),
                               "the %s triangle is blank, which could stand for zeros or for a "
                               "mirror image; fill it in, or give the file to cholesky or solve",
                               part == LOWER ? "upper" : "lower");
    /* Ragged text could otherwise ask for memory out of all proportion to its length. */
    for (size_t i = table->first; i < table->end; i++)
        ND_TRY(read_row(table, i, part, NULL));

    *out = (numd_tensor){NUMD_F64, 2, {(int64_t)rows, (int64_t)columns}};
    if (numd_tensor_alloc(out)) return nd_no_host_memory();
    double *values = out->data;
    for (size_t row = 0; row < rows; row++)
        ND_TRY(read_row(table, table->first + row, part, values + row * columns));
    for (size_t row = 0; part != WHOLE && row < rows; row++)
        for (size_t column = 0; column < columns; column++)
            if (!holds(part, row, column))
                values[row * columns + column] =
                    table->options->triangular ? 0 : values[column * columns + row];
    return nd_ok();
}

static nd_status read_labels(const nd_table *table, nd_labels *out)
{
    for (size_t i = table->first; table->labelled && i < table->end; i++) {
        nd_span rest = nd_table_fields(table, i);
        nd_field label;
        if (nd_field_next(&rest, table->separator, &label))
            ND_TRY(nd_label_list_add(&out->rows, label));
    }
    if (!table->has_header) return nd_ok();

    /* The header may or may not have a name above the labels. */
    const size_t width = nd_table_row(table, table->first - 1).width;
    const size_t columns = table->width - table->labelled;
    if (width < columns || width > table->width) return nd_ok();
    nd_span rest = nd_table_fields(table, table->first - 1);
    nd_field name;
    for (size_t i = 0; i < width && nd_field_next(&rest, table->separator, &name); i++)
        if (i + columns >= width) ND_TRY(nd_label_list_add(&out->columns, name));
    nd_status st = nd_labels_check_square(out, table->options->square);
    nd_status_locate(&st, "line %zu", table->lines[table->first - 1].number);
    return st;
}

/* --header and --labels apply to all of a command's files. Where they may be meant for the
 * right-hand side, they leave alone a matrix that is square without them. */
static nd_status find_layout(nd_table *table)
{
    const nd_read_options *given = table->options;
    if (given->beside_right_side && (given->header || given->labels)) {
        nd_text warnings = {0};
        nd_read_options detecting = *given;
        detecting.header = detecting.labels = ND_DETECT;
        detecting.warnings = &warnings;
        nd_table trial = *table;
        trial.options = &detecting;
        const bool square = !nd_table_find_layout(&trial).code && nd_table_fits(&trial);
        nd_text_free(&warnings);
        trial.options = given;
        if (square) *table = trial;
        if (square) return nd_ok();
    }
    return nd_table_find_layout(table);
}

nd_status nd_table_read(nd_span text, const nd_read_options *options, numd_tensor *out)
{
    nd_table table = {.options = options, .text = text, .separator = options->separator};
    nd_labels unwanted = {0};
    nd_status st = collect_lines(&table);
    if (!st.code) st = find_layout(&table);
    if (!st.code) st = nd_table_check_asides(&table);
    if (!st.code) st = nd_table_find_decimal(&table);
    if (!st.code) st = read_rows(&table, out);
    if (!st.code) st = read_labels(&table, options->found ? options->found : &unwanted);
    nd_labels_clear(&unwanted);
    free(table.lines);
    return st;
}
