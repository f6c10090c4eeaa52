/* The lines around a table's rows: comments, titles, footnotes and empty rows. Such a line is left
 * out only if it cannot be a row whose values are missing or spoilt. */
#include "clients/cli/files/table.h"

static nd_span without_marks(nd_span text)
{
    while (text.start < text.end && strchr("#%/", *text.start))
        text.start++;
    return nd_span_trim(text);
}

bool nd_line_is_marked(nd_line line)
{
    const nd_span text = nd_span_trim(line.text);
    /* A spreadsheet's #N/A or #DIV/0! is a value. */
    const nd_span word = {text.start, text.start + strcspn(text.start, ",;|\t \r\n")};
    if (*text.start == '#') return !nd_cell_resembles_number(word);
    return *text.start == '%' || nd_span_starts_with(text, "//");
}

/* Whether a marked line has the form of model, which is a row. */
static bool resembles_row(const nd_table *table, size_t line, const nd_row *model)
{
    const nd_row row = nd_table_row(table, line);
    const size_t values = row.numbers + row.doubtful;
    if (nd_field_is_name(model->head) || table->options->labels == ND_YES) {
        if (table->separator == ' ') return values + 1 >= model->width;
        return values > 0 ? row.fields <= model->fields : row.fields == model->fields;
    }
    /* "#4,2" is a row that was struck out. "#NV,2" and "####,2" are a spreadsheet's. */
    const nd_span head = without_marks(row.head.text);
    const bool spoilt =
        nd_span_length(head) ? !nd_cell_is_number(head) : nd_span_starts_with(row.head.text, "###");
    return spoilt && nd_row_is_numeric(&row) && row.width == model->width;
}

void nd_table_drop_comments(nd_table *table)
{
    nd_row model = {0};
    for (size_t i = table->line_count; i-- > 0 && !nd_row_is_numeric(&model);)
        if (!nd_line_is_marked(table->lines[i])) model = nd_table_row(table, i);
    size_t kept = 0;
    for (size_t i = 0; i < table->line_count; i++)
        if (!nd_line_is_marked(table->lines[i]) || resembles_row(table, i, &model))
            table->lines[kept++] = table->lines[i];
    table->line_count = kept;
}

static bool header_has(const nd_table *table, nd_span name)
{
    const nd_span header = table->lines[table->first - table->has_header].text;
    return table->has_header &&
           memmem(header.start, nd_span_length(header), name.start, nd_span_length(name));
}

static nd_status check_marked_rows(const nd_table *table)
{
    if (!table->labelled || table->options->labels == ND_YES || nd_table_fits(table))
        return nd_ok();
    for (size_t i = table->first; i < table->end; i++)
        if (nd_line_is_marked(table->lines[i]) &&
            !header_has(table, nd_table_row(table, i).head.text))
            return nd_table_refuse(table, i,
                                   "\"%.*s\" could be a comment or a row; if it is a row, put its "
                                   "label in quotes, and otherwise delete it",
                                   ND_SPAN_TEXT(table->lines[i].text));
    return nd_ok();
}

/* Words with no value among them. Where spaces part the fields, or nothing does, one whole number
 * after the first word is still a part of the prose, as in "Load case 3". */
static bool is_prose(nd_table table, size_t line)
{
    table.margin = 0;
    const nd_row whole = nd_table_row(&table, line);
    if (table.separator != ' ' && whole.numbers + whole.doubtful) return false;
    if (table.separator != ' ' && table.width > 1) return true;

    nd_span rest = table.lines[line].text;
    nd_field word;
    size_t counts = 0;
    for (size_t i = 0; nd_field_next(&rest, ' ', &word); i++) {
        const bool has_digit = strcspn(word.text.start, "0123456789") < nd_span_length(word.text);
        if (!has_digit || !nd_cell_resembles_number(word.text)) continue;
        if (i == 0 || !nd_cell_read_count(word.text, &(int64_t){0})) return false;
        counts++;
    }
    const bool one_value_is_a_row = table.labelled && table.separator == ' ' &&
                                    (table.width == 2 || whole.width == 2) &&
                                    (line >= table.end || !table.has_header);
    return counts <= !one_value_is_a_row;
}

/* Whether a line of prose could be a row that has only its label, or a word for its one value. */
static bool could_be_row(const nd_table *table, size_t line)
{
    const nd_row row = nd_table_row(table, line);
    /* A square matrix whose header counts its columns has no room for another row. */
    if (table->options->square && table->has_header && nd_table_fits(table)) return false;
    if (table->width == 1) return true;
    if (table->separator == ' ') /* "Source: survey" has as many words by chance. */
        return row.width == table->width && row.head.text.end[-1] != ':';
    return (table->labelled && row.fields >= table->width) || row.width >= table->width;
}

/* "3" or "3 3" above a 3 by 3 matrix. */
static bool states_size(const nd_table *table, size_t line)
{
    nd_span rest = nd_table_fields(table, line);
    const size_t width = nd_table_row(table, line).width;
    int64_t size[2] = {0};
    nd_field field;
    for (size_t i = 0; i < width; i++)
        if (i == 2 || !nd_field_next(&rest, table->separator, &field) ||
            !nd_cell_read_count(field.text, &size[i]))
            return false;
    return (size_t)size[0] == nd_table_row_count(table) && (size_t)size[width == 2] == table->width;
}

/* MATLAB prints "1.0e-03 *" above a matrix whose elements are all small or all large. */
static bool is_scale(nd_span text)
{
    text = nd_span_trim(text);
    return text.end > text.start && text.end[-1] == '*' &&
           nd_cell_is_number(nd_span_trim((nd_span){text.start, text.end - 1}));
}

/* Whether the line, which is above the header that the layout found, may be the true header. The
 * line after it would then be a row without numbers. */
static bool could_be_header(const nd_table *table, size_t line)
{
    if (table->options->header == ND_NO || nd_table_row(table, line).width != table->width ||
        line + 1 == table->first)
        return false;
    const nd_row next = nd_table_row(table, line + 1);
    /* A line with values is refused as a row, which says more. */
    if (!next.width || !is_prose(*table, line + 1)) return false;
    if (table->separator != ' ' && table->width > 1) return true;
    /* Here a title too can have a field for each column, so a blank line must set it apart. */
    const bool adjacent = table->lines[line].number + 1 == table->lines[line + 1].number;
    if (table->width > 1) return adjacent && table->labelled && next.width <= table->width;
    return adjacent && table->options->header != ND_YES && !nd_table_fits(table);
}

static nd_status check_titles(nd_table *table)
{
    for (size_t i = 0; i < table->first; i++)
        if (is_scale(table->lines[i].text) || is_scale(nd_table_row(table, i).head.text))
            return nd_table_refuse(table, i,
                                   "\"%.*s\" scales the numbers below, which were rounded for "
                                   "display; save the matrix itself, as MATLAB's writematrix does",
                                   ND_SPAN_TEXT(nd_span_trim(table->lines[i].text)));

    for (size_t i = 0; i < table->first - table->has_header; i++) {
        if (states_size(table, i)) {
            nd_table_warn(table, i, "took \"%.*s\" for the matrix's size",
                          ND_SPAN_TEXT(table->lines[i].text));
        } else if (!is_prose(*table, i) || (i + 1 == table->first && could_be_row(table, i))) {
            table->has_header = i && nd_table_row(table, i - 1).width == table->width;
            table->first = i;
        } else if (could_be_header(table, i)) {
            return nd_table_refuse(
                table, i + 1,
                "\"%.*s\" is below the header, but is not a row of numbers; fill in "
                "its values, or leave only one line of names above the rows",
                ND_SPAN_TEXT(table->lines[i + 1].text));
        }
    }
    return nd_ok();
}

static void check_footnotes(nd_table *table)
{
    for (size_t i = table->end; i < table->line_count; i++) {
        /* A lone word below labelled rows is more likely the label of a row with nothing in it. */
        const nd_span text = nd_span_trim(table->lines[i].text);
        const bool lone_label = table->labelled && !memchr(text.start, ' ', nd_span_length(text));
        if (is_prose(*table, i) && !could_be_row(table, i) && !lone_label) continue;
        table->end = i + 1;
        return;
    }
    if (table->end < table->line_count)
        nd_table_warn(table, table->end, "left out \"%.*s\" and all after it, as a footnote",
                      ND_SPAN_TEXT(table->lines[table->end].text));
}

/* The first line among or beside the rows that has only their separators, or one numbered 0. */
static nd_line find_empty_row(const nd_table *table)
{
    const size_t after =
        table->first ? table->lines[table->first - 1].number : (size_t)table->options->skip;
    const size_t before =
        table->end < table->line_count ? table->lines[table->end].number : SIZE_MAX;
    nd_span rest = table->text;
    for (nd_line line = {0}; nd_line_next(&rest, &line) && line.number < before;) {
        nd_span fields = line.text;
        nd_field field = {0};
        size_t count = 0;
        while (nd_field_next(&fields, table->separator, &field) && !nd_span_length(field.text))
            count++;
        if (line.number > after && !nd_span_length(field.text) && count >= ND_MAX(table->width, 2))
            return line;
    }
    return (nd_line){0};
}

/* A spreadsheet leaves empty rows around its data, but pandas writes a row of NaN the same way. */
static nd_status check_empty_rows(const nd_table *table)
{
    const nd_read_options *options = table->options;
    const size_t number = table->labelled ? 0 : find_empty_row(table).number;
    if (!number) return nd_ok();
    const bool empty_column =
        table->margin || nd_table_row(table, table->first).fields > table->width;
    if (options->square && empty_column)
        return nd_fail(ND_BAD_REQUEST,
                       "line %zu: this row is empty, and so is column %zu, as when a variable has "
                       "no values; fill in or delete both",
                       number, table->margin ? 1 : table->width + 1);
    if (nd_table_fits(table) || options->shape_is_checked) return nd_ok();
    return nd_fail(ND_BAD_REQUEST,
                   "line %zu: this row is empty; write NaN for values that are missing, or delete "
                   "the row",
                   number);
}

nd_status nd_table_check_asides(nd_table *table)
{
    ND_TRY(check_titles(table));
    check_footnotes(table);
    ND_TRY(check_marked_rows(table));
    return check_empty_rows(table);
}
