/* Where a table's numbers are, below its header and beside its labels. */
#include "clients/cli/files/table.h"

/* Whole numbers from here on that count up by one are taken for possible years. */
#define FIRST_YEAR 1800

/* The commonest width among the last numeric lines, or 0 if there are none. */
static size_t usual_width(const nd_table *table)
{
    size_t widths[ND_SAMPLED_LINES], count = 0, usual = 0, most = 0;
    for (size_t i = table->line_count; i-- > 0 && count < ND_SAMPLED_LINES;) {
        const nd_row row = nd_table_row(table, i);
        if (nd_row_is_numeric(&row)) widths[count++] = row.width;
    }
    for (size_t i = 0; i < count; i++) {
        size_t same = 0;
        for (size_t j = 0; j < count; j++)
            same += widths[j] == widths[i];
        if (same > most || (same == most && widths[i] > usual)) usual = widths[i];
        most = ND_MAX(most, same);
    }
    return usual;
}

static bool is_row(const nd_table *table, size_t line)
{
    const nd_row row = nd_table_row(table, line);
    return nd_row_is_numeric(&row) && row.width == table->width;
}

static bool first_column_is_empty(const nd_table *table)
{
    for (size_t i = table->first; i < table->end; i++)
        if (nd_span_length(nd_table_row(table, i).head.text)) return false;
    return true;
}

static nd_status refuse_without_rows(const nd_table *table)
{
    const size_t last = table->line_count - 1;
    nd_span rest = table->lines[last].text;
    nd_field field;
    const bool some = nd_table_row(table, last).numbers > 0;
    for (size_t i = 0; some && nd_field_next(&rest, table->separator, &field); i++)
        if (i > 0 && nd_span_length(field.text) && !nd_cell_is_number(field.text))
            return nd_table_refuse(
                table, last,
                "field %zu, \"%.*s\", is not a number; only the first column may hold labels",
                i + 1, ND_SPAN_TEXT(field.text));
    return nd_table_refuse(table, last, "\"%.*s\" is not a row of numbers, nor is any other line",
                           ND_SPAN_TEXT(table->lines[last].text));
}

/* In a lower triangle only the last row is full, and each row above is one field shorter. */
static void climb_triangle(nd_table *table)
{
    for (nd_row below = nd_table_row(table, table->first); table->first && below.numbers > 1;) {
        const nd_row row = nd_table_row(table, table->first - 1);
        if (!nd_row_is_numeric(&row) || row.width + 1 != below.width) return;
        table->first--;
        below = row;
    }
}

static nd_status find_rows(nd_table *table)
{
    table->width = usual_width(table);
    if (!table->width) return refuse_without_rows(table);
    for (table->first = 0; !is_row(table, table->first);)
        table->first++;
    for (table->end = table->line_count; !is_row(table, table->end - 1);)
        table->end--;
    if (nd_table_row_count(table) == 1) climb_triangle(table);
    while (table->width > 1 && first_column_is_empty(table)) {
        table->margin++;
        table->width--;
    }
    return nd_ok();
}

/* The whole number that a line's fields, past the first few, count up from, or -1. */
static int64_t origin_across(const nd_table *table, size_t line, size_t skipped)
{
    nd_span rest = nd_table_fields(table, line);
    nd_field field;
    int64_t origin = -1, value;
    const size_t width = nd_table_row(table, line).width;
    for (size_t i = 0; i < width && nd_field_next(&rest, table->separator, &field); i++) {
        if (i < skipped) continue;
        if (!nd_cell_read_count(field.text, &value)) return -1;
        if (i == skipped) origin = value;
        if (value != origin + (int64_t)(i - skipped)) return -1;
    }
    return origin;
}

/* Whether they count up from 0 or 1. */
static bool counts_across(const nd_table *table, size_t line, size_t skipped)
{
    const int64_t origin = origin_across(table, line, skipped);
    return origin == 0 || origin == 1;
}

/* Whether the first column counts up from 0 or 1, starting at that line. */
static bool counts_down(const nd_table *table, size_t from)
{
    int64_t origin = -1, value;
    for (size_t i = from; i < table->end; i++) {
        if (!nd_cell_read_count(nd_table_row(table, i).head.text, &value)) return false;
        if (i == from) origin = value;
        if (origin > 1 || value != origin + (int64_t)(i - from)) return false;
    }
    return origin >= 0;
}

/* Whether the first column starts with whole numbers that all differ, as ids do. */
static bool could_be_ids(const nd_table *table)
{
    int64_t ids[ND_SAMPLED_LINES];
    for (size_t i = 0; i < ND_MIN(nd_table_row_count(table), ND_SAMPLED_LINES); i++) {
        if (!nd_cell_read_count(nd_table_row(table, table->first + i).head.text, &ids[i]))
            return false;
        for (size_t j = 0; j < i; j++)
            if (ids[j] == ids[i]) return false;
    }
    return true;
}

/* Whether the last column, from that line on, has no field that is only digits. Programs write a
 * column of floats so, which sets it apart from ids beside it and from a count above it. */
static bool ends_in_floats(const nd_table *table, size_t from)
{
    for (size_t i = from; i < table->end; i++) {
        nd_span rest = nd_table_fields(table, i);
        nd_field field = {0};
        for (size_t column = 0; column < table->width; column++)
            nd_field_next(&rest, table->separator, &field);
        if (nd_span_starts_with(field.text, "-")) field.text.start++;
        if (nd_cell_read_count(field.text, &(int64_t){0})) return false;
    }
    return true;
}

/* Whether the first row, past its corner, is rising whole numbers that the first column repeats, as
 * years or node numbers are. That they are repeated says little: so it is in any symmetric matrix.
 */
static bool names_match(const nd_table *table)
{
    nd_span rest = nd_table_fields(table, table->first);
    nd_field field;
    if (nd_table_row_count(table) != table->width) return false;
    nd_field_next(&rest, table->separator, &field);
    int64_t before = -1, across, down;
    for (size_t i = table->first + 1; i < table->end; i++, before = across)
        if (!nd_field_next(&rest, table->separator, &field) ||
            !nd_cell_read_count(field.text, &across) || across <= before ||
            !nd_cell_read_count(nd_table_row(table, i).head.text, &down) || down != across)
            return false;
    return true;
}

/* Whether the command's needs are met without the first row, but not with it. */
static bool one_row_too_many(const nd_table *table, size_t columns)
{
    const size_t wanted = table->options->square ? columns : (size_t)table->options->rows;
    return wanted && nd_table_row_count(table) == wanted + 1;
}

static void warn_of_numeric_header(const nd_table *table)
{
    nd_table_warn(table, table->first,
                  "took these numbers for a header; if they are data, say --header no");
}

/* The first row has a corner that is no number, and numbers after it. */
static bool corner_starts_header(const nd_table *table, nd_field corner)
{
    const bool counts = counts_across(table, table->first, 1);
    const bool empty = !nd_span_length(corner.text);
    if (nd_field_is_name(nd_table_row(table, table->first + 1).head)) return empty;
    if (!empty && !nd_field_is_name(corner)) return false;
    if (counts && counts_down(table, table->first + 1)) return true;
    /* This is how pandas writes a series without a name, whatever its index. */
    if (empty && table->width == 2 && origin_across(table, table->first, 1) == 0) return true;
    if (table->width <= 2 || !(counts || names_match(table))) return false;
    warn_of_numeric_header(table);
    return true;
}

/* Decides whether the first row, though it holds numbers, names the columns. */
static nd_status find_numeric_header(const nd_table *table, bool *found)
{
    const nd_read_options *options = table->options;
    const size_t line = table->first;
    const nd_field corner = nd_table_row(table, line).head;
    const bool cornered = !nd_cell_is_number(corner.text);
    *found = cornered && corner_starts_header(table, corner);
    const int64_t origin = origin_across(table, line, cornered);
    const size_t columns = table->width - cornered, rows = nd_table_row_count(table);
    const bool years = origin >= FIRST_YEAR && columns > 1;
    if (*found || (origin != 0 && origin != 1 && !years)) return nd_ok();

    /* A single number is a header only as pandas writes one: a 0 above floats. */
    const bool lone_zero = origin == 0 && ends_in_floats(table, line + 1);
    bool doubtful = false;
    if (one_row_too_many(table, columns)) {
        *found = columns > 1 || lone_zero;
        doubtful = !*found && !cornered;
    } else if (!options->square && !options->rows && !options->shape_is_checked) {
        if (columns == 1)
            doubtful = lone_zero;
        else if (origin == 1)
            doubtful = columns > 2 && rows == columns + 1;
        else
            doubtful = rows != columns || ends_in_floats(table, line + 1);
    }
    if (*found) warn_of_numeric_header(table);
    if (!doubtful) return nd_ok();
    return nd_table_refuse(table, line,
                           "\"%.*s\" could be data or number the columns; say --header no or "
                           "--header yes",
                           ND_SPAN_TEXT(table->lines[line].text));
}

/* Whether most of its fields are names and none is a number. "NA" can be a name among others. */
static bool is_names(const nd_row *row)
{
    return !row->numbers && 2 * row->doubtful < row->width;
}

/* R, and pandas when it prints, write no name above the labels. */
static bool is_short_header(const nd_table *table, size_t line)
{
    const nd_row row = nd_table_row(table, line);
    const nd_field label = nd_table_row(table, table->first).head;
    if (label.quoted && row.head.quoted) return true;
    if (nd_field_is_name(label))
        return row.numbers ? counts_across(table, line, 0) : is_names(&row) && row.width > 1;
    if (row.numbers) return origin_across(table, line, 0) == 0 && counts_down(table, table->first);
    return could_be_ids(table) && nd_table_row_count(table) == row.width;
}

/* Whether the line just above the rows names the columns. */
static bool is_header(const nd_table *table, size_t line)
{
    const nd_row row = nd_table_row(table, line);
    if (table->options->header == ND_YES) return row.width + 1 >= table->width;
    if (row.width + 1 == table->width)
        return row.fields == row.width && is_short_header(table, line);
    if (row.width < table->width || (table->separator == ' ' && row.width > table->width))
        return false;
    const bool above_labels =
        !nd_span_length(row.head.text) && nd_field_is_name(nd_table_row(table, table->first).head);
    if (above_labels) return true;
    if (table->width > 1) return is_names(&row);

    /* Above a single column, "5kg" and "about 1.5" are spoilt values. */
    nd_span rest = table->lines[line].text;
    for (nd_field word; nd_field_next(&rest, ' ', &word);)
        if (memchr(word.text.start, '.', nd_span_length(word.text)) && nd_cell_is_number(word.text))
            return false;
    return !row.doubtful && !strchr("0123456789+-.", *row.head.text.start);
}

/* A column that the header names must have values. */
static nd_status check_header(const nd_table *table)
{
    const size_t line = table->first - 1, end = table->margin + table->width;
    nd_span rest = table->lines[line].text;
    nd_field name;
    for (size_t i = 0; nd_field_next(&rest, table->separator, &name); i++)
        if ((i < table->margin || i >= end) && nd_span_length(name.text))
            return nd_table_refuse(table, line,
                                   "column %zu, \"%.*s\", is empty in every row; fill it in or "
                                   "delete it, or if this line is a title, say --skip %zu",
                                   i + 1, ND_SPAN_TEXT(name.text), table->lines[line].number);
    return nd_ok();
}

static nd_status find_header(nd_table *table)
{
    const nd_choice choice = table->options->header;
    if (choice == ND_NO) return nd_ok();
    table->has_header = table->first && is_header(table, table->first - 1);

    /* Between spaces, what looked like a header may be a title with as many words. */
    bool numeric = choice == ND_YES && !table->has_header;
    if (choice == ND_DETECT && (!table->has_header || table->separator == ' ') &&
        nd_table_row_count(table) > 1)
        ND_TRY(find_numeric_header(table, &numeric));
    table->first += numeric;
    table->has_header |= numeric;
    if (table->first == table->end)
        return nd_table_refuse(table, table->first - 1, "no rows follow this header");
    return table->has_header && table->separator != ' ' ? check_header(table) : nd_ok();
}

static bool header_announces_labels(const nd_table *table)
{
    static const char *const names[] = {"unnamed: 0", "index", "idx", "id",
                                        "row",        "no",    "no.", NULL};
    if (!table->has_header) return false;
    const nd_row row = nd_table_row(table, table->first - 1);
    return row.width + 1 == table->width || !nd_span_length(row.head.text) ||
           nd_span_is_one_of(row.head.text, names) ||
           (nd_field_is_name(row.head) && nd_row_is_numeric(&row));
}

/* The first column holds whole numbers that could be ids. */
static nd_status find_numeric_labels(nd_table *table)
{
    const nd_read_options *options = table->options;
    const size_t rows = nd_table_row_count(table);
    if (options->square) {
        table->labelled =
            table->width == rows + 1 && (table->has_header || counts_down(table, table->first));
        if (table->labelled)
            nd_table_warn(table, table->first,
                          "took the first column for labels; if it is data, say --labels no");
        return nd_ok();
    }
    const bool floats = ends_in_floats(table, table->first);
    const bool numbered = rows > 2 && counts_down(table, table->first);
    bool doubtful = table->has_header || floats || numbered;
    if (!options->right_side) {
        /* Nothing says that one column is expected, so it takes two of the three signs. */
        doubtful = table->has_header + floats + numbered >= 2 && rows != table->width &&
                   !options->shape_is_checked;
    }
    if (numbered && !doubtful)
        nd_table_warn(table, table->first,
                      "read the first column as data; if it numbers the rows, say --labels yes");
    if (rows < 2 || !doubtful) return nd_ok();
    return nd_table_refuse(table, table->first,
                           "the first column, from %.*s on, could be data or the ids of the rows; "
                           "say --labels no or --labels yes",
                           ND_SPAN_TEXT(nd_table_row(table, table->first).head.text));
}

static nd_status find_labels(nd_table *table)
{
    table->labelled = table->options->labels == ND_YES;
    if (table->options->labels != ND_DETECT || table->width < 2) return nd_ok();
    if ((table->labelled = header_announces_labels(table))) return nd_ok();

    size_t names = 0, numbers = 0;
    for (size_t i = table->first; i < ND_MIN(table->end, table->first + ND_SAMPLED_LINES); i++) {
        const nd_field head = nd_table_row(table, i).head;
        names += nd_field_is_name(head);
        numbers += nd_cell_is_number(head.text);
    }
    /* Among numbers, a name is more likely a slip, and reading it as a number reports it. */
    table->labelled = names && !numbers;
    return !names && could_be_ids(table) ? find_numeric_labels(table) : nd_ok();
}

nd_status nd_table_find_layout(nd_table *table)
{
    static const char *const totals[] = {"total", "totals", "sum", "mean", "average", "all", NULL};
    ND_TRY(find_rows(table));
    ND_TRY(find_header(table));
    ND_TRY(find_labels(table));
    if (table->labelled && table->width == 1)
        return nd_table_refuse(table, table->first, "no numbers follow the label");
    const nd_span label = nd_table_row(table, table->end - 1).head.text;
    if (!table->labelled || table->options->labels == ND_YES || nd_table_fits(table) ||
        !nd_span_is_one_of(label, totals))
        return nd_ok();
    return nd_table_refuse(table, table->end - 1,
                           "the row \"%.*s\" may sum up the others; delete it, or if it is data, "
                           "say --labels yes",
                           ND_SPAN_TEXT(label));
}
