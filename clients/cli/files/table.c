#include "clients/cli/files/table.h"

#include <stdarg.h>
#include <stdlib.h>

nd_span nd_table_fields(const nd_table *table, size_t line)
{
    nd_span rest = table->lines[line].text;
    nd_field field;
    for (size_t i = 0; i < table->margin; i++)
        nd_field_next(&rest, table->separator, &field);
    return rest;
}

nd_row nd_table_row(const nd_table *table, size_t line)
{
    nd_span rest = nd_table_fields(table, line);
    nd_row row = {0};
    nd_field field;
    for (size_t column = 0; nd_field_next(&rest, table->separator, &field); column++) {
        if (column == 0) row.head = field;
        if (!nd_span_length(field.text)) continue;
        row.width = column + 1;
        if (nd_cell_is_number(field.text)) {
            row.numbers++;
        } else {
            row.doubtful += nd_cell_resembles_number(field.text);
            row.words += column > 0;
        }
    }
    return row;
}

void nd_table_warn(const nd_table *table, size_t line, const char *format, ...)
{
    char message[256];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    nd_text_print(table->options->warnings, "line %zu: %s\n", table->lines[line].number, message);
}

/* Nothing but separators and empty quotes, as a spreadsheet writes an empty row; or a rule. */
static bool is_blank(nd_span text)
{
    /* Alone on a line, these stand for a missing value. */
    if (nd_span_length(text) == 2 && nd_span_starts_with(text, "\"\"")) return false;
    size_t strokes = 0;
    for (const char *at = text.start; at < text.end; at++) {
        if (!strchr(",;|\t \"-=+:", *at)) return false;
        strokes += strchr("-=+:", *at) != NULL;
    }
    return strokes == 0 || memmem(text.start, nd_span_length(text), "---", 3) ||
           nd_span_starts_with(text, "===");
}

static bool is_comment(nd_span text)
{
    /* A spreadsheet's #N/A or #DIV/0! starts a row, which must not vanish. */
    const nd_span word = {text.start, text.start + strcspn(text.start, ",;|\t \r\n")};
    if (*text.start == '#') return !nd_cell_resembles_number(word);
    return *text.start == '%' || nd_span_starts_with(text, "//");
}

/* Excel's "sep=;" line, which it may put in quotes. 0 if this is none. */
static char declared_separator(nd_span text)
{
    text.start += *text.start == '"';
    return nd_span_starts_with(text, "sep=") && nd_span_length(text) > 4 ? text.start[4] : 0;
}

static nd_status collect_lines(nd_table *table, nd_span text)
{
    size_t capacity = 0;
    for (nd_line line = {0}; nd_line_next(&text, &line);) {
        const nd_span content = nd_span_trim(line.text);
        if (line.number <= (size_t)table->options->skip || is_blank(content) || is_comment(content))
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
    return table->line_count ? nd_ok() : nd_fail(ND_BAD_REQUEST, "the file holds no numbers");
}

static nd_status refuse_width(const nd_table *table, size_t line)
{
    const size_t width = nd_table_row(table, line).width;
    const char *remedy = "";
    if (table->separator == ',' && ND_MAX(width, table->width) == 2)
        remedy = "; if the commas are decimal marks, say --decimal comma";
    else if (line == table->first)
        remedy = "; if it is not data, --skip N leaves out the first N lines";
    return nd_table_refuse(table, line, "this row has %zu field%s, but others have %zu%s", width,
                           width == 1 ? "" : "s", table->width, remedy);
}

/* What the user can say if a field that is no number is not meant to be one. */
static const char *remedy_for(const nd_table *table, size_t line, size_t column, nd_span text)
{
    const bool empty = !nd_span_length(text);
    if (empty && column > 0 && table->separator == '\t')
        return "; if the tabs only align columns, say --separator space";
    if (!empty && column == 0 && table->width > 1 && !nd_cell_resembles_number(text))
        return "; if it is the row's label, say --labels yes";
    const bool could_be_header = line == table->first && !table->has_header;
    return could_be_header ? "; if this line is a header, say --header yes" : "";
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

/* With values NULL it only counts the fields. */
static nd_status read_row(const nd_table *table, size_t line, double *values)
{
    nd_span rest = table->lines[line].text;
    nd_field field;
    size_t width = 0;
    for (size_t i = 0; nd_field_next(&rest, table->separator, &field); i++) {
        if (i < table->margin) continue;
        const size_t column = i - table->margin;
        if (nd_span_length(field.text)) width = column + 1;
        if (!values || column < table->labelled || column >= table->width) continue;
        if (!nd_cell_read(field.text, table->decimal, values++))
            return refuse_field(table, line, column, field.text);
    }
    return width == table->width ? nd_ok() : refuse_width(table, line);
}

static nd_status read_rows(const nd_table *table, numd_tensor *out)
{
    /* Ragged text could otherwise ask for memory out of all proportion to its length. */
    for (size_t i = table->first; i < table->end; i++)
        ND_TRY(read_row(table, i, NULL));

    const size_t columns = table->width - table->labelled;
    *out = (numd_tensor){NUMD_F64, 2, {(int64_t)(table->end - table->first), (int64_t)columns}};
    if (numd_tensor_alloc(out)) return nd_no_host_memory();
    for (size_t i = table->first; i < table->end; i++)
        ND_TRY(read_row(table, i, (double *)out->data + (i - table->first) * columns));
    return nd_ok();
}

nd_status nd_table_read(nd_span text, const nd_read_options *options, numd_tensor *out)
{
    nd_table table = {.options = options, .separator = options->separator};
    nd_status st = collect_lines(&table, text);
    if (!st.code && !table.separator) nd_table_find_separator(&table);
    if (!st.code) st = nd_table_find_layout(&table);
    if (!st.code) st = nd_table_find_decimal(&table);
    if (!st.code) st = read_rows(&table, out);
    free(table.lines);
    return st;
}
