/* The names that delimited text gives its rows and columns, and how two lists of them compare. */
#pragma once

#include "clients/c/tensor_list.h"
#include "clients/cli/files/lines.h"

/* Owns its names. Start it at {0}, which stands for no labels. */
typedef struct {
    char **names;
    size_t count;
} nd_label_list;

typedef struct {
    nd_label_list rows, columns;
} nd_labels;

nd_status nd_label_list_add(nd_label_list *list, nd_field field);
void nd_label_list_clear(nd_label_list *list);
void nd_labels_clear(nd_labels *labels);

bool nd_labels_equal(const nd_labels *a, const nd_labels *b);

/* False if the list is empty or only counts, as 0, 1, 2 and V1, V2, V3 do. */
bool nd_label_list_has_names(const nd_label_list *list);

/* Refuses a square table whose rows and columns have the same labels in different orders. If it is
 * to be symmetric, labels that agree only in part are refused too. */
nd_status nd_labels_check_square(const nd_labels *labels, bool symmetric);

/* Puts the rows of b, a matrix or a vector whose labels are *rows, in the order of a
 * square matrix's labels. *rows is reordered likewise. Without labels on both sides nothing moves.
 */
nd_status nd_labels_align(const nd_labels *matrix, nd_label_list *rows, numd_tensor *b);
