#include "kernels/quant/book.h"
#include "kernels/quant/quant.h"

#include <pthread.h>

enum { DECADES = 7 };

static nd_dynamic_book books[2];

static void fill_values(nd_dynamic_book *book, bool is_unsigned)
{
    const int zero = book->code_of_zero = is_unsigned ? 0 : ND_BOOK_SIZE / 2 - 1;
    int rank = 1;
    for (int decade = 0; decade < DECADES; decade++) {
        const int cells = 1 << (decade + is_unsigned);
        const double top = pow(10, decade + 1 - DECADES);
        for (int cell = 0; cell < cells; cell++, rank++) {
            const float centre = (float)(top * (0.1 + 0.9 * (cell + 0.5) / cells));
            book->values[zero + rank] = centre;
            if (!is_unsigned) book->values[zero - rank] = -centre;
        }
    }
    book->values[ND_BOOK_SIZE - 1] = 1;
}

static void fill_ranks(nd_dynamic_book *book)
{
    const int zero = book->code_of_zero, top = ND_BOOK_SIZE - 1 - zero;
    for (int rank = 0; rank < top; rank++) {
        const float border = (book->values[zero + rank] + book->values[zero + rank + 1]) * 0.5f;
        const bool tie_goes_up = nd_nearest_code(book->values, border) > zero + rank;
        book->next_rank_from[rank] = tie_goes_up ? border : nextafterf(border, INFINITY);
    }
    book->next_rank_from[top] = INFINITY;
    for (uint32_t bucket = 0; bucket <= ND_LAST_BUCKET - ND_FIRST_BUCKET; bucket++) {
        const float least = nd_f32_from_bits((ND_FIRST_BUCKET + bucket) << ND_BUCKET_SHIFT);
        const uint32_t rank = nd_nearest_code(book->values, least) - zero;
        book->least_ranks[bucket / 4] |= rank << bucket % 4 * 8;
    }
}

static void fill_books(void)
{
    for (int is_unsigned = 0; is_unsigned < 2; is_unsigned++) {
        fill_values(&books[is_unsigned], is_unsigned);
        fill_ranks(&books[is_unsigned]);
    }
}

const nd_dynamic_book *nd_dynamic_books(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_books);
    return books;
}

const float *nd_dynamic8_values(void)
{
    return nd_dynamic_books()->values;
}
