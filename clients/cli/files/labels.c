#include "clients/cli/files/labels.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"

nd_status nd_label_list_add(nd_label_list *list, nd_field field)
{
    char **names = reallocarray(list->names, list->count + 1, sizeof *names);
    if (names) list->names = names;
    char *name = names ? calloc(nd_span_length(field.text) + 1, 1) : NULL;
    if (!name) return nd_no_host_memory();
    names[list->count++] = name;
    for (const char *at = field.text.start; at < field.text.end; at++) {
        *name++ = *at;
        at += field.quoted && *at == '"' && at[1] == '"';
    }
    return nd_ok();
}

void nd_label_list_clear(nd_label_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->names[i]);
    free(list->names);
    *list = (nd_label_list){0};
}

void nd_labels_clear(nd_labels *labels)
{
    nd_label_list_clear(&labels->rows);
    nd_label_list_clear(&labels->columns);
}

bool nd_label_list_has_names(const nd_label_list *list)
{
    if (!list->count) return false;
    const char *first = list->names[0];
    const size_t stem = strcspn(first, DIGITS);
    char *suffix, *rest;
    const size_t origin = strtoull(first + stem, &suffix, 10);
    if (!first[stem] || origin > 1) return true;
    for (size_t i = 1; i < list->count; i++) {
        const char *name = list->names[i];
        if (strncmp(name, first, stem) || strtoull(name + stem, &rest, 10) != origin + i ||
            strcmp(rest, suffix))
            return true;
    }
    return false;
}

/* R's data frames spell the columns of "BRK-B", "7203" and "NA" as "BRK.B", "X7203" and "NA.". */
static bool names_agree(const char *row, const char *column)
{
    if (!strcmp(row, column)) return true;
    column += *column == 'X' && !isalpha((unsigned char)*row);
    for (; *row && (*row == *column || (*column == '.' && !isalnum((unsigned char)*row))); row++)
        column++;
    return !*row && (!*column || !strcmp(column, "."));
}

/* The place of the first such name from that place on, or list->count. */
static size_t find(const nd_label_list *list, const char *name, size_t from)
{
    while (from < list->count && !names_agree(name, list->names[from]))
        from++;
    return from;
}

static size_t count_in_place(const nd_label_list *rows, const nd_label_list *columns)
{
    size_t count = 0;
    for (size_t i = 0; i < rows->count; i++)
        count += names_agree(rows->names[i], columns->names[i]);
    return count;
}

bool nd_labels_equal(const nd_labels *a, const nd_labels *b)
{
    return a->rows.count == b->rows.count && a->columns.count == b->columns.count &&
           count_in_place(&a->rows, &b->rows) == a->rows.count &&
           count_in_place(&a->columns, &b->columns) == a->columns.count;
}

static size_t count_shared(const nd_label_list *rows, const nd_label_list *columns)
{
    size_t count = 0;
    for (size_t i = 0; i < rows->count; i++)
        count += find(columns, rows->names[i], 0) < columns->count;
    return count;
}

/* Whether the lists are not two spellings of one set, but at least one of them merely counts. */
static bool go_by_position(const nd_label_list *a, const nd_label_list *b, size_t shared)
{
    const int named = nd_label_list_has_names(a) + nd_label_list_has_names(b);
    return named == 0 || (named == 1 && shared == 0);
}

nd_status nd_labels_check_square(const nd_labels *labels, bool symmetric)
{
    const nd_label_list *rows = &labels->rows, *columns = &labels->columns;
    const size_t n = rows->count;
    if (n != columns->count || count_in_place(rows, columns) == n) return nd_ok();
    const size_t shared = count_shared(rows, columns);
    /* Labels with nothing in common, such as "r_x" and "c_x", cannot be compared. */
    if (shared < n && (!symmetric || shared == 0 || go_by_position(rows, columns, shared)))
        return nd_ok();
    size_t i = 0;
    while (names_agree(rows->names[i], columns->names[i]))
        i++;
    return nd_fail(ND_BAD_REQUEST,
                   "the rows and columns %s: row %zu is \"%.60s\", but column %zu is "
                   "\"%.60s\"; save them with the same labels in the same order",
                   shared == n ? "are labelled in different orders" : "have different labels",
                   i + 1, rows->names[i], i + 1, columns->names[i]);
}

/* names and sorted have room for all the rows, and names starts out as NULLs. */
static nd_status sort_rows(const nd_label_list *order, const nd_label_list *rows,
                           const numd_tensor *b, char **names, numd_tensor *sorted)
{
    const size_t bytes = numd_tensor_bytes(b) / rows->count;
    for (size_t i = 0; i < rows->count; i++) {
        const size_t to = find(order, rows->names[i], 0);
        if (to == order->count)
            return nd_fail(ND_BAD_ARGUMENT,
                           "the matrix has no label \"%.60s\"; its own start with \"%.60s\"",
                           rows->names[i], order->names[0]);
        if (names[to])
            return nd_fail(ND_BAD_ARGUMENT,
                           "the label \"%.60s\" is used twice, so the rows cannot be matched to "
                           "the matrix's",
                           rows->names[i]);
        names[to] = rows->names[i];
        memcpy((char *)sorted->data + to * bytes, (const char *)b->data + i * bytes, bytes);
    }
    for (size_t i = 0; i < order->count; i++)
        if (!names[i])
            return nd_fail(ND_BAD_ARGUMENT, "no row has the matrix's label \"%.60s\"",
                           order->names[i]);
    return nd_ok();
}

nd_status nd_labels_align(const nd_labels *matrix, nd_label_list *rows, numd_tensor *b)
{
    if (!rows->count) return nd_ok();
    const size_t with_rows = count_shared(rows, &matrix->rows);
    const size_t with_columns = count_shared(rows, &matrix->columns);
    const bool by_rows = with_rows == with_columns ? nd_label_list_has_names(&matrix->rows)
                                                   : with_rows > with_columns;
    const nd_label_list *order =
        by_rows || !matrix->columns.count ? &matrix->rows : &matrix->columns;
    if (!order->count || go_by_position(rows, order, ND_MAX(with_rows, with_columns)) ||
        (rows->count == order->count && count_in_place(rows, order) == order->count))
        return nd_ok();

    numd_tensor sorted = *b;
    sorted.shape[0] = (int64_t)order->count;
    sorted.data = NULL;
    char **names = calloc(order->count, sizeof *names);
    nd_status st = !names || numd_tensor_alloc(&sorted) ? nd_no_host_memory() : nd_ok();
    if (!st.code) st = sort_rows(order, rows, b, names, &sorted);
    if (!st.code) {
        memcpy(b->data, sorted.data, numd_tensor_bytes(b));
        memcpy(rows->names, names, rows->count * sizeof *names);
    }
    numd_tensor_free(&sorted);
    free(names);
    return st;
}
