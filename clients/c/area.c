#include "clients/c/area.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "clients/c/reply.h"
#include "clients/c/tensor.h"

#define PATIENCE_SECONDS 10
#define LONGEST_WORD 64
/* The daemon pins this much at a time, and pages that are pinned can no longer be merged. */
#define WIDENING_STEP (4 * ND_MIB)
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux has it from 6.1 on, but glibc names it only from 2.37 on. */
#endif

/* The offer may come from another host, and what it names here may be any socket. So no more of it
 * than a plain word is ever passed on. */
static const char *word_of(const cJSON *offer, const char *key)
{
    const char *word = nd_reply_string(offer, key);
    const bool plain =
        word && strlen(word) <= LONGEST_WORD && !word[strspn(word, "0123456789abcdef")];
    return plain ? word : NULL;
}

/* A leading @ stands for the NUL of an abstract name. */
static bool connect_to(int lease, const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const size_t length = strlen(name);
    if (length >= sizeof address.sun_path) return false;
    memcpy(address.sun_path, name, length + 1);
    if (*name == '@') address.sun_path[0] = '\0';
    const struct timeval patience = {.tv_sec = PATIENCE_SECONDS};
    setsockopt(lease, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(lease, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    return !connect(lease, (struct sockaddr *)&address,
                    offsetof(struct sockaddr_un, sun_path) + length);
}

/* Returns the area's descriptor, or -1. */
static int redeem(int lease, const char *ticket)
{
    static const char granted[] = "leased\n";
    char line[LONGEST_WORD + 16];
    const int length = snprintf(line, sizeof line, "lease %s\n", ticket);
    if (send(lease, line, length, MSG_NOSIGNAL) != length) return -1;

    int descriptor = -1;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof descriptor)];
    struct msghdr message = {.msg_iov = &(struct iovec){line, sizeof line},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = CMSG_LEN(sizeof descriptor)};
    const ssize_t received = TEMP_FAILURE_RETRY(recvmsg(lease, &message, MSG_CMSG_CLOEXEC));
    const struct cmsghdr *rights = received > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    if (!rights || rights->cmsg_type != SCM_RIGHTS) return -1;
    memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    if (received == (ssize_t)strlen(granted) && !memcmp(line, granted, received)) return descriptor;
    close(descriptor);
    return -1;
}

/* Maps the file where a huge page can start. */
static void *map_aligned(int descriptor, size_t bytes)
{
    char *room =
        mmap(NULL, bytes + ND_HUGE_PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return room;
    const size_t before = -(uintptr_t)room % ND_HUGE_PAGE_BYTES;
    if (before) munmap(room, before);
    munmap(room + before + bytes, ND_HUGE_PAGE_BYTES - before);
    void *data =
        mmap(room + before, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0);
    if (data == MAP_FAILED) munmap(room + before, bytes);
    return data;
}

/* Takes over the descriptor. */
static bool map(int descriptor, nd_area *out)
{
    struct stat file;
    const bool is_area =
        !fstat(descriptor, &file) && file.st_size > 0 && file.st_size % ND_HUGE_PAGE_BYTES == 0;
    void *data = is_area ? map_aligned(descriptor, file.st_size) : MAP_FAILED;
    close(descriptor);
    if (data == MAP_FAILED) return false;
    /* A child would otherwise keep the pages for as long as it lives. */
    madvise(data, file.st_size, MADV_DONTFORK);
    *out = (nd_area){data, (uint64_t)file.st_size, .process = getpid()};
    return true;
}

bool nd_area_open(const cJSON *offer, nd_area *out)
{
    const char *id = word_of(offer, "id"), *ticket = word_of(offer, "ticket");
    const char *name = nd_reply_string(offer, "socket");
    const int lease = id && ticket && name ? socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
    if (lease < 0) return false;
    const int descriptor = connect_to(lease, name) ? redeem(lease, ticket) : -1;
    if (descriptor < 0 || !map(descriptor, out)) {
        close(lease);
        return false;
    }
    out->lease = lease;
    snprintf(out->header, sizeof out->header, "X-Numd-Staging: %s", id);
    return true;
}

void nd_area_close(nd_area *area)
{
    if (!area->data) return;
    if (area->process == getpid()) {
        munmap(area->data, area->bytes);
        shutdown(area->lease, SHUT_RDWR); /* A child may have a copy of the descriptor. */
    }
    close(area->lease);
    *area = (nd_area){0};
}

void nd_area_close_if_gone(nd_area *area)
{
    if (!area->data) return;
    if (area->process != getpid() || poll(&(struct pollfd){area->lease, POLLIN}, 1, 0) > 0)
        nd_area_close(area);
}

void nd_area_widen(nd_area *area, uint64_t bytes)
{
    const uint64_t end = ND_MIN((uint64_t)nd_round_up(bytes, WIDENING_STEP), area->bytes);
    for (; area->widened < end; area->widened += ND_HUGE_PAGE_BYTES) {
        /* Most hosts give shared memory huge pages only by merging, which needs a page to begin. */
        char *page = area->data + area->widened;
        (void)*(volatile char *)page;
        if (!madvise(page, ND_HUGE_PAGE_BYTES, MADV_COLLAPSE)) continue;
        area->widened = area->bytes;
        return;
    }
}

char *nd_area_range(nd_area *area, uint64_t offset, uint64_t length)
{
    if (offset > area->bytes || length > area->bytes - offset) return NULL;
    /* One call for all the new pages costs a fraction of a fault for each. */
    const uint64_t end = ND_MIN((uint64_t)nd_round_up(offset + length, 64 * ND_KIB), area->bytes);
    if (end > area->faulted) {
        madvise(area->data + area->faulted, end - area->faulted, MADV_POPULATE_WRITE);
        area->faulted = end;
    }
    return area->data + offset;
}
