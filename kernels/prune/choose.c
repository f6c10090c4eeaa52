/* A radix selection: each histogram tells the next digit of the last weight that must go. Three
 * settle its saliency, and only a tie there takes more, over its index. */
#include "kernels/prune/choose.h"

static nd_status count_digits(nd_stream *stream, const nd_digit_histogram *histogram,
                              uint64_t *counts)
{
    const size_t bytes = ND_DIGITS * sizeof *counts;
    ND_TRY(nd_stream_fill(stream, histogram->counts, 0, bytes));
    ND_TRY(nd_prune_for(stream->device)->count(stream, histogram));
    /* A copy to ordinary memory would wait inside the driver, holding up other threads. */
    ND_TRY(nd_stream_wait(stream));
    ND_TRY(nd_stream_copy(stream, counts, histogram->counts, bytes));
    return nd_stream_wait(stream);
}

/* Adds the digit that holds the last of the wanted weights to the prefix, and leaves wanted at how
 * many of that digit's are to go. True if they all are. */
static bool narrow(nd_digit_histogram *histogram, const uint64_t *counts, int64_t *wanted)
{
    uint64_t digit = 0;
    while (digit + 1 < ND_DIGITS && (int64_t)counts[digit] < *wanted)
        *wanted -= (int64_t)counts[digit++];
    histogram->cut.prefix[histogram->word] |= digit << histogram->shift;
    histogram->cut.known[histogram->word] |= (uint64_t)(ND_DIGITS - 1) << histogram->shift;
    return (int64_t)counts[digit] == *wanted;
}

static int highest_shift(uint64_t largest)
{
    int shift = 0;
    while (largest >> shift >= ND_DIGITS)
        shift += ND_DIGIT_BITS;
    return shift;
}

/* False after the last. */
static bool next_digit(nd_digit_histogram *histogram)
{
    histogram->shift -= ND_DIGIT_BITS;
    if (histogram->shift >= 0) return true;
    histogram->shift = highest_shift(histogram->size - 1);
    return ++histogram->word < 2;
}

nd_status nd_choose(nd_stream *stream, const nd_choice *choice, nd_cutoff *out)
{
    nd_digit_histogram histogram = {choice->size, choice->saliency, choice->mask,
                                    .shift = highest_shift(UINT32_MAX), .counts = choice->counts};
    uint64_t counts[ND_DIGITS];
    ND_TRY(count_digits(stream, &histogram, counts));
    int64_t wanted = -choice->survivors;
    for (int digit = 0; digit < ND_DIGITS; digit++)
        wanted += (int64_t)counts[digit];

    histogram.cut.takes_any = wanted > 0;
    while (wanted > 0 && !narrow(&histogram, counts, &wanted) && next_digit(&histogram))
        ND_TRY(count_digits(stream, &histogram, counts));
    *out = histogram.cut;
    return nd_ok();
}
