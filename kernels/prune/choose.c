/* A radix selection: each histogram tells the next digit of the last weight that must go. Three
 * settle its saliency, and only a tie there takes more, over its index. */
#include "kernels/prune/choose.h"

static nd_status take_census(nd_stream *stream, const nd_census *census, uint64_t *counts)
{
    const size_t bytes = ND_DIGITS * sizeof *counts;
    ND_TRY(nd_stream_fill(stream, census->counts, 0, bytes));
    ND_TRY(nd_prune_for(stream->device)->count(stream, census));
    /* A copy to ordinary memory would wait inside the driver, holding up other threads. */
    ND_TRY(nd_stream_wait(stream));
    ND_TRY(nd_stream_copy(stream, counts, census->counts, bytes));
    return nd_stream_wait(stream);
}

/* Adds the digit that holds the last of the wanted weights to the prefix, and leaves wanted at how
 * many of that digit's are to go. True if they all are. */
static bool narrow(nd_census *census, const uint64_t *counts, int64_t *wanted)
{
    uint64_t digit = 0;
    while (digit + 1 < ND_DIGITS && (int64_t)counts[digit] < *wanted)
        *wanted -= (int64_t)counts[digit++];
    census->cut.prefix[census->word] |= digit << census->shift;
    census->cut.known[census->word] |= (uint64_t)(ND_DIGITS - 1) << census->shift;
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
static bool next_digit(nd_census *census)
{
    census->shift -= ND_DIGIT_BITS;
    if (census->shift >= 0) return true;
    census->shift = highest_shift(census->size - 1);
    return ++census->word < 2;
}

nd_status nd_choose(nd_stream *stream, const nd_choice *choice, nd_cutoff *out)
{
    nd_census census = {choice->size, choice->saliency, choice->mask,
                        .shift = highest_shift(UINT32_MAX), .counts = choice->counts};
    uint64_t counts[ND_DIGITS];
    ND_TRY(take_census(stream, &census, counts));
    int64_t wanted = -choice->survivors;
    for (int digit = 0; digit < ND_DIGITS; digit++)
        wanted += (int64_t)counts[digit];

    census.cut.takes_any = wanted > 0;
    while (wanted > 0 && !narrow(&census, counts, &wanted) && next_digit(&census))
        ND_TRY(take_census(stream, &census, counts));
    *out = census.cut;
    return nd_ok();
}
