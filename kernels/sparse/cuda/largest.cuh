/* A team finds the largest magnitudes of one block.
 *
 * The threshold is found a bit at a time, by counting the keys that reach it. That takes no
 * atomics, so ties cost nothing, but it looks at each key up to 31 times. So a long block is
 * narrowed first: the k largest elements lie in the k octets whose peaks are largest, ties going
 * to the lower index in both. At a density of 0.01 the two searches have a fifth as many keys as
 * the block has elements, and the block is read once, and 8% of it again.
 *
 * A source gives the block's elements:
 *   float at(int i);
 *   octet eight(int i);   from i on, where i + lead is a multiple of 8;
 *   int lead;             from 0 to 7. */
#pragma once

#include "kernels/common/cuda/octet.cuh"
#include "kernels/common/keys.h"
#include "kernels/sparse/cuda/team.cuh"
#include "kernels/sparse/sparse.h"

namespace nd::sparse
{

/* Longer blocks get a thread block each. */
constexpr int longest_for_a_warp = 1024;
/* Keys that need more shared memory than this are formed anew at each look. */
constexpr size_t most_key_bytes = 96 * ND_KIB;
constexpr int no_key = -1;

ND_MATH int whole_vectors(int words)
{
    return (words + 3) & ~3;
}

/* How a block is searched, and the words of shared memory that a team needs for it. */
struct variant {
    bool narrows;
    int key_words, words;
};

ND_MATH variant variant_for(int length, int kept, int team_size)
{
    if (length <= octet_size * team_size || 2 * octet_size * kept > length)
        return {false, whole_vectors(length), whole_vectors(length)};
    const int key_words = whole_vectors(ND_MAX(length / octet_size + 2, kept * octet_size));
    return {true, key_words, key_words + whole_vectors((kept + 1) / 2)};
}

/* Launches ForWarps or ForBlocks(arguments..., room_words, first_block), with a team of that kind
 * for each of so many blocks. None of them is longer than the pattern's first. */
template <auto ForWarps, auto ForBlocks, typename... Arguments>
nd_status launch_searches(nd_stream *stream, const nd_pattern &pattern, int64_t blocks,
                          Arguments... arguments)
{
    const nd_span longest = nd_pattern_span(&pattern, 0);
    const int threads = longest.length <= longest_for_a_warp ? warp_size : team_threads;
    return with_constant<warp_size, team_threads>(threads, [&](auto size) {
        using Team = team<decltype(size)::value>;
        const size_t most =
            ND_MIN(stream->device->shared_per_block - ND_KIB, most_key_bytes) / Team::per_block;
        const int wanted = variant_for(longest.length, longest.kept, Team::size).words;
        const int words = wanted * sizeof(int) <= most ? wanted : octet_size * Team::size;
        constexpr auto kernel = Team::size == warp_size ? ForWarps : ForBlocks;
        return Team::template launch_teams<kernel>(stream, blocks, longest.length,
                                                   words * sizeof(int), arguments..., words);
    });
}

template <typename Team>
struct stored_keys {
    const int *keys;
    int count;

    /* Waits until the team has written them, in whole vectors. */
    __device__ stored_keys(const int *room, int length) : keys(room), count(length)
    {
        Team::sync();
    }

    template <typename Key>
    __device__ static stored_keys fill(int *room, int length, Key key)
    {
        for (int i = Team::rank(); i < whole_vectors(length); i += Team::size)
            room[i] = i < length ? key(i) : no_key;
        return {room, length};
    }

    __device__ int at(int i) const
    {
        return keys[i];
    }

    /* The team's threads visit each key once between them. */
    template <typename Visit>
    __device__ void share(Visit visit) const
    {
#pragma unroll 1
        for (int i = 4 * Team::rank(); i < count; i += 4 * Team::size) {
            const int4 four = *reinterpret_cast<const int4 *>(keys + i);
            visit(four.x), visit(four.y), visit(four.z), visit(four.w);
        }
    }
};

template <typename Team, typename Source>
struct fresh_keys {
    const Source &source;
    int count;

    __device__ int at(int i) const
    {
        return nd_magnitude_key(source.at(i));
    }

    template <typename Visit>
    __device__ void share(Visit visit) const
    {
        for (int i = Team::rank(); i < count; i += Team::size)
            visit(at(i));
    }
};

/* At least kept keys reach the result, and at most kept exceed it. */
template <typename Team, typename Keys>
__device__ int find_threshold(Team &team, const Keys &keys, int kept)
{
    unsigned untried = 0;
    keys.share([&](int key) { untried |= ND_MAX(key, 0); });
    untried = team.unite(untried);
    int threshold = 0;
    for (int reaching = keys.count; untried && reaching > kept;) {
        const int bit = 1 << (31 - __clz(static_cast<int>(untried))), trial = threshold | bit;
        untried ^= bit;
        int count = 0;
        keys.share([&](int key) { count += key >= trial; });
        count = team.total(count);
        if (count >= kept) threshold = trial, reaching = count;
    }
    return threshold;
}

/* Calls emit(entry, i) for the kept largest keys, with entries in the order of i. Keys that change
 * meanwhile can leave entries out, but no entry is beyond kept. Ends with a barrier. */
template <typename Team, typename Keys, typename Emit>
__device__ void emit_largest(Team &team, const Keys &keys, int kept, Emit emit)
{
    const int threshold = find_threshold(team, keys, kept);
    const int each = (keys.count + Team::size - 1) / Team::size * warp_size;
    const int from = Team::rank() / warp_size * each, to = ND_MIN(from + each, keys.count);
    int above = 0, equal = 0;
    for (int i = from + lane(); i < to; i += warp_size) {
        const int key = keys.at(i);
        above += key > threshold;
        equal += key == threshold;
    }
    const auto aboves = team.add(above), equals = team.add(equal);
    const int all_ties = kept - aboves.all;
    int ties = all_ties - equals.earlier_warps;
    int first_entry = aboves.earlier_warps + ND_MIN(equals.earlier_warps, all_ties);
    for (int start = from; start < to; start += warp_size) {
        const int i = start + lane(), key = i < to ? keys.at(i) : no_key;
        const unsigned tied = warp_ballot(key == threshold);
        const bool wins = key > threshold || (key == threshold && count_below(tied) < ties);
        const unsigned winners = warp_ballot(wins);
        const int entry = first_entry + count_below(winners);
        if (wins && entry >= 0 && entry < kept) emit(entry, i);
        first_entry += __popc(winners);
        ties -= __popc(tied);
    }
    Team::sync();
}

__device__ inline bool is_within(int i, int length)
{
    return static_cast<unsigned>(i) < static_cast<unsigned>(length);
}

/* The octet may reach past either end of the block, and has zeros there. */
template <typename Source>
__device__ octet octet_from(const Source &source, int i, int length)
{
    if (i >= 0 && i + octet_size <= length) return source.eight(i);
    return collect(octet_size,
                   [&](int j) { return is_within(i + j, length) ? source.at(i + j) : 0; });
}

__device__ inline int peak_of(const octet &values)
{
    uint32_t most = 0;
    for (const float value : values.at)
        most = ND_MAX(most, nd_f32_bits(value) & 0x7fffffff);
    return nd_magnitude_key(nd_f32_from_bits(most));
}

template <typename Team, typename Source>
__device__ void find_by_octets(Team &team, const Source &source, int length, int kept, int *room,
                               uint16_t *octets, uint16_t *indices)
{
    const auto start_of = [&](int k) { return k * octet_size - source.lead; };
    const auto peaks = stored_keys<Team>::fill(
        room, (source.lead + length + octet_size - 1) / octet_size,
        [&](int k) { return peak_of(octet_from(source, start_of(k), length)); });
    emit_largest(team, peaks, kept, [&](int entry, int k) { octets[entry] = k; });

    for (int entry = Team::rank(); entry < kept; entry += Team::size) {
        const int i = start_of(octets[entry]);
        const octet values = octet_from(source, i, length);
        for (int j = 0; j < octet_size; j++)
            room[entry * octet_size + j] =
                is_within(i + j, length) ? nd_magnitude_key(values.at[j]) : no_key;
    }
    emit_largest(team, stored_keys<Team>(room, kept * octet_size), kept, [&](int entry, int k) {
        indices[entry] = start_of(octets[k / octet_size]) + k % octet_size;
    });
}

/* Writes the block's indices as select does, and calls keep(entry, value) for each. room_words is
 * what launch_searches gave; the launch has so many for each team. */
template <typename Team, typename Source, typename Keep>
__device__ void find_largest(const Source &source, int length, int kept, int room_words,
                             uint16_t *indices, Keep keep)
{
    Team team;
    int *room = dynamic_shared<int>() + threadIdx.x / Team::size * room_words;
    const variant chosen = variant_for(length, kept, Team::size);
    const auto emit = [&](int entry, int i) { indices[entry] = i; };
    const fresh_keys<Team, Source> fresh{source, length};
    if (kept == length || chosen.words > room_words) {
        /* The answer if all are kept, and otherwise for entries that changing keys leave out. */
        for (int entry = Team::rank(); entry < kept; entry += Team::size)
            emit(entry, entry);
        Team::sync();
        if (kept < length) emit_largest(team, fresh, kept, emit);
    } else if (chosen.narrows) {
        find_by_octets(team, source, length, kept, room,
                       reinterpret_cast<uint16_t *>(room + chosen.key_words), indices);
    } else {
        const auto keys = stored_keys<Team>::fill(room, length, [&](int i) { return fresh.at(i); });
        emit_largest(team, keys, kept, emit);
    }
    for (int entry = Team::rank(); entry < kept; entry += Team::size) {
        const int index = indices[entry];
        keep(entry, source.at(ND_MIN(index, length - 1)));
    }
}

} // namespace nd::sparse
