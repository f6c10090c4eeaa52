/* Where a table's numbers are, among titles, a header row, a column of labels and footnotes. */
#include "clients/cli/files/table.h"

static size_t row_count(const nd_table *table)
{
    return table->end - table->first;
}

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

/* A line that is no row, but too much like one to pass for a title or a footnote. */
static bool is_spoilt_row(const nd_table *table, size_t line)
{
    const nd_row row = nd_table_row(table, line);
    const size_t values = row.numbers + row.doubtful;
    if (values == row.width) return true;
    return row.width + 1 >= table->width && 2 * values >= row.width &&
           (values > 1 || row.width == table->width);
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

static nd_status find_rows(nd_table *table)
{
    table->width = usual_width(table);
    if (!table->width) return refuse_without_rows(table);
    for (table->first = 0; !is_row(table, table->first);)
        table->first++;
    for (table->end = table->line_count;
         !is_row(table, table->end - 1) && !is_spoilt_row(table, table->end - 1);)
        table->end--;
    if (table->end < table->line_count)
        nd_table_warn(table, table->end, "left out \"%.*s\" and all after it, as a footnote",
                      ND_SPAN_TEXT(table->lines[table->end].text));
    while (table->width > 1 && first_column_is_empty(table)) {
        table->margin++;
        table->width--;
    }
    return nd_ok();
}

/* Where a line's fields, past the first few, count up from: 0 or 1; or -1 if they do not. */
static int64_t counts_across(const nd_table *table, size_t line, size_t skipped)
{
    nd_span rest = nd_table_fields(table, line);
    nd_field field;
    int64_t origin = -1, value;
    const size_t width = nd_table_row(table, line).width;
    for (size_t i = 0; i < width && nd_field_next(&rest, table->separator, &field); i++) {
        if (i < skipped) continue;
        if (!nd_cell_read_count(field.text, &value)) return -1;
        if (i == skipped) origin = value;
        if (origin > 1 || value != origin + (int64_t)(i - skipped)) return -1;
    }
    return origin;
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

/* Whether the first row, past its corner, is rising whole numbers that the first column repeats, as
 * years or node numbers are. That they are repeated says little: so it is in any symmetric matrix.
 */
static bool names_match(const nd_table *table)
{
    nd_span rest = nd_table_fields(table, table->first);
    nd_field field;
    if (row_count(table) != table->width) return false;
    nd_field_next(&rest, table->separator, &field);
    int64_t before = -1, across, down;
    for (size_t i = table->first + 1; i < table->end; i++, before = across)
        if (!nd_field_next(&rest, table->separator, &field) ||
            !nd_cell_read_count(field.text, &across) || across <= before ||
            !nd_cell_read_count(nd_table_row(table, i).head.text, &down) || down != across)
            return false;
    return true;
}

static bool is_label(nd_field field)
{
    return nd_span_length(field.text) && !nd_cell_resembles_number(field.text);
}

/* Whether the command's needs are met without the first row, but not with it. */
static bool one_row_too_many(const nd_table *table, size_t columns)
{
    const size_t wanted = table->options->square ? columns : (size_t)table->options->rows;
    return wanted && row_count(table) == wanted + 1;
}

static void warn_of_numeric_header(const nd_table *table)
{
    nd_table_warn(table, table->first,
                  "took these numbers for a header; if they are data, say --header no");
}

/* The first row has a corner that is no number, and numbers after it. */
static bool corner_starts_header(const nd_table *table, nd_field corner)
{
    const bool counts = counts_across(table, table->first, 1) >= 0;
    const bool empty = !nd_span_length(corner.text);
    if (is_label(nd_table_row(table, table->first + 1).head))
        return empty || (counts && one_row_too_many(table, table->width - 1));
    if (!empty && !is_label(corner)) return false;
    if (counts && counts_down(table, table->first + 1)) return true;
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
    const int64_t origin = counts_across(table, line, cornered);
    if (*found || origin < 0) return nd_ok();

    const size_t columns = table->width - cornered;
    if (one_row_too_many(table, columns)) {
        *found = true;
        warn_of_numeric_header(table);
    }
    if (options->square || options->rows || columns < 2) return nd_ok();
    if (row_count(table) == columns + 1 && (origin == 0 || columns > 2))
        return nd_table_refuse(table, line,
                               "\"%.*s\" could be data or number the columns; say --header no or "
                               "--header yes",
                               ND_SPAN_TEXT(table->lines[line].text));
    if (origin == 0)
        nd_table_warn(table, line,
                      "read these numbers as data; if they number the columns, say "
                      "--header yes");
    return nd_ok();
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
    return (size_t)size[0] == row_count(table) && (size_t)size[width == 2] == table->width;
}

/* R, and pandas when it prints, write no name above the labels. */
static bool is_short_header(const nd_table *table, size_t line)
{
    const nd_row row = nd_table_row(table, line);
    if (row.width + 1 != table->width || !counts_down(table, table->first)) return false;
    if (nd_table_row(table, table->first).head.quoted && row.head.quoted) return true;
    if (row.numbers) return counts_across(table, line, 0) == 0;
    return row_count(table) == row.width;
}

/* Sets *header to the line that names the columns, or to line_count if none does. */
static nd_status find_header(nd_table *table, size_t *header)
{
    const nd_choice choice = table->options->header;
    size_t above = table->first;
    *header = table->line_count;
    if (above && choice != ND_NO) {
        const nd_row row = nd_table_row(table, above - 1);
        const bool named = row.width >= table->width && !is_spoilt_row(table, above - 1);
        const bool numbered_labels = row.width + 1 == table->width &&
                                     is_label(nd_table_row(table, table->first).head) &&
                                     counts_across(table, above - 1, 0) >= 0;
        const bool declared = choice == ND_YES && row.width + 1 >= table->width;
        if (named || numbered_labels || declared || is_short_header(table, above - 1))
            *header = --above;
    }
    for (size_t i = 0; i < above; i++) {
        if (!is_spoilt_row(table, i)) continue;
        if (!states_size(table, i)) {
            table->first = i; /* reading it as a row then says what is wrong with it */
            return nd_ok();
        }
        nd_table_warn(table, i, "took \"%.*s\" for the matrix's size",
                      ND_SPAN_TEXT(table->lines[i].text));
    }

    /* What looked like a header may be a title with as many words. */
    const bool titled = *header == table->line_count || table->separator == ' ';
    bool numeric = choice == ND_YES && *header == table->line_count;
    if (choice == ND_DETECT && titled && row_count(table) > 1)
        ND_TRY(find_numeric_header(table, &numeric));
    if (numeric) *header = table->first++;
    return nd_ok();
}

static bool header_announces_labels(const nd_table *table, size_t header)
{
    static const char *const names[] = {"unnamed: 0", "index", "idx", "id",
                                        "row",        "no",    "no.", NULL};
    if (header == table->line_count) return false;
    const nd_row row = nd_table_row(table, header);
    if (row.width + 1 == table->width) return true;
    return row.width == table->width &&
           (!nd_span_length(row.head.text) || nd_span_is_one_of(row.head.text, names) ||
            (is_label(row.head) && nd_row_is_numeric(&row)));
}

static bool find_labels(const nd_table *table, size_t header)
{
    const nd_read_options *options = table->options;
    if (options->labels != ND_DETECT) return options->labels == ND_YES;
    if (table->width < 2) return false;
    if (header_announces_labels(table, header)) return true;

    size_t names = 0, numbers = 0;
    for (size_t i = table->first; i < ND_MIN(table->end, table->first + ND_SAMPLED_LINES); i++) {
        const nd_field head = nd_table_row(table, i).head;
        names += is_label(head);
        numbers += nd_cell_is_number(head.text);
    }
    /* Among numbers, a name is more likely a slip, and reading it as a number reports it. */
    if (names) return numbers == 0;
    if (!counts_down(table, table->first)) return false;

    const bool surplus = options->square && table->width == row_count(table) + 1;
    if (surplus)
        nd_table_warn(table, table->first,
                      "took the first column for row numbers; if it is data, say --labels no");
    else if (!options->square && row_count(table) > 2)
        nd_table_warn(table, table->first,
                      "read the first column as data; if it numbers the rows, say --labels yes");
    return surplus;
}

/* Readings that are right for most files, yet would pass off a damaged one as whole. */
static void warn_of_edges(const nd_table *table, size_t header)
{
    static const char *const totals[] = {"total", "totals", "sum", "mean", "average", "all", NULL};
    const nd_span label = nd_table_row(table, table->end - 1).head.text;
    if (table->labelled && nd_span_is_one_of(label, totals))
        nd_table_warn(table, table->end - 1, "read the row \"%.*s\" as data", ND_SPAN_TEXT(label));
    if (header == table->line_count || table->options->header != ND_DETECT) return;

    const nd_span text = table->lines[header].text;
    const nd_row row = nd_table_row(table, header);
    if (row.width > table->width && table->separator != ' ')
        nd_table_warn(table, header, "this has %zu fields, but the rows below have only %zu",
                      row.width, table->width);
    const bool has_digit = strcspn(text.start, "0123456789") < nd_span_length(text);
    if (table->width == 1 && row.numbers < row.width && (header > 0 || has_digit))
        nd_table_warn(table, header,
                      "took \"%.*s\" for a header, not a value; --header yes confirms it",
                      ND_SPAN_TEXT(text));
}

nd_status nd_table_find_layout(nd_table *table)
{
    size_t header;
    ND_TRY(find_rows(table));
    ND_TRY(find_header(table, &header));
    if (row_count(table) == 0) return nd_table_refuse(table, header, "no rows follow this header");
    table->has_header =
        header < table->line_count && nd_table_row(table, header).width == table->width;
    table->labelled = find_labels(table, header);
    if (table->labelled && table->width == 1)
        return nd_table_refuse(table, table->first, "no numbers follow the label");
    warn_of_edges(table, header);
    return nd_ok();
}
