/* Limits are read from a folder of made-up files, which stands for /proc and /sys. */
#include "kernels/device/cgroup.h"

#include <ftw.h>
#include <limits.h>
#include <omp.h>
#include <stdio.h>
#include <sys/stat.h>

#include "kernels/device/device.h"
#include "tests/support/check.h"

#define NONE UINT64_MAX
#define OTHER_MOUNTS                                                                               \
    "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"                                      \
    "23 22 0:21 / /proc rw - proc proc rw\n"
#define VERSION_2_MOUNT "30 22 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"

static char root[PATH_MAX / 2];

/* The build sends every call here, the CPU device's included. */
__typeof__(nd_cgroup_read) __real_nd_cgroup_read, __wrap_nd_cgroup_read;
nd_cgroup_limits __wrap_nd_cgroup_read(const char *real_root)
{
    assert_string_equal(real_root, "");
    return __real_nd_cgroup_read(root);
}

static int make_root(void **state)
{
    (void)state;
    snprintf(root, sizeof root, "%s/numd-cgroup-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    return !mkdtemp(root);
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static int remove_root(void **state)
{
    (void)state;
    return nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *name, const char *content)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fputs(content, file);
    assert_int_equal(fclose(file), 0);
}

static void join(const char *groups, const char *mounts)
{
    put("/proc/self/cgroup", groups);
    put("/proc/self/mountinfo", mounts);
}

#define assert_limits(bytes, core_count)                                                           \
    do {                                                                                           \
        assert_int_equal(nd_cgroup_read("").memory, bytes);                                        \
        assert_int_equal(nd_cgroup_read("").cores, core_count);                                    \
    } while (0)

static void the_tightest_of_a_unit_and_its_ancestors_counts(void **state)
{
    (void)state;
    join("0::/system.slice/numd.service\n", OTHER_MOUNTS VERSION_2_MOUNT);
    put("/sys/fs/cgroup/system.slice/other.service/memory.max", "1\n");
    put("/sys/fs/memory.max", "1\n");
    put("/sys/fs/cgroup/system.slice/numd.service/memory.max", "max\n");
    put("/sys/fs/cgroup/system.slice/numd.service/cpu.max", "max 100000\n");
    assert_limits(NONE, NONE);
    put("/sys/fs/cgroup/system.slice/numd.service/memory.max", "8589934592\n");
    put("/sys/fs/cgroup/system.slice/numd.service/cpu.max", "250000 100000\n");
    assert_limits(8 * ND_GIB, 3);
    put("/sys/fs/cgroup/system.slice/memory.max", "4294967296\n");
    put("/sys/fs/cgroup/system.slice/cpu.max", "400000 50000\n");
    assert_limits(4 * ND_GIB, 3);
    put("/sys/fs/cgroup/cpu.max", "1000 100000\n");
    assert_limits(4 * ND_GIB, 1);
}

static void a_container_sees_its_group_as_the_top(void **state)
{
    (void)state;
    join("0::/\n", VERSION_2_MOUNT);
    put("/sys/fs/cgroup/memory.max", "1073741824\n");
    put("/sys/fs/cgroup/cpu.max", "200000 100000\n");
    assert_limits(ND_GIB, 2);
    join("0::/../elsewhere\n", VERSION_2_MOUNT);
    assert_limits(NONE, NONE);
}

static void version_1_has_a_group_for_each_controller(void **state)
{
    (void)state;
    join("5:cpuset:/c\n4:memory:/a/b\n3:cpu,cpuacct:/x/y\n1:name=systemd:/c\n0::/c\n",
         "31 30 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
         "32 30 0:28 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
         "33 30 0:29 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
         "34 30 0:30 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n");
    put("/sys/fs/cgroup/memory/a/b/memory.limit_in_bytes", "9223372036854771712\n");
    put("/sys/fs/cgroup/memory/a/memory.limit_in_bytes", "2147483648\n");
    put("/sys/fs/cgroup/memory/x/memory.limit_in_bytes", "1\n");
    put("/sys/fs/cgroup/cpu,cpuacct/x/y/cpu.cfs_quota_us", "-1\n");
    put("/sys/fs/cgroup/cpu,cpuacct/x/y/cpu.cfs_period_us", "100000\n");
    put("/sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_quota_us", "1000\n");
    put("/sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_period_us", "100000\n");
    assert_limits(2 * ND_GIB, NONE);
    put("/sys/fs/cgroup/cpu,cpuacct/x/cpu.cfs_quota_us", "200000\n");
    put("/sys/fs/cgroup/cpu,cpuacct/x/cpu.cfs_period_us", "50000\n");
    assert_limits(2 * ND_GIB, 4);
}

static void a_mount_may_hold_only_part_of_a_hierarchy(void **state)
{
    (void)state;
    const char *mount = "33 30 0:29 /box\\134x2d1 /my\\040groups ro - cgroup cgroup rw,memory\n";
    put("/my groups/memory.limit_in_bytes", "2147483648\n");
    put("/my groups/a:b/memory.limit_in_bytes", "1073741824\n");
    join("4:memory:/box\\x2d1\n", mount);
    assert_limits(2 * ND_GIB, NONE);
    join("4:memory:/box\\x2d1/a:b\n", mount);
    assert_limits(ND_GIB, NONE);
    join("4:memory:/box\\x2d12\n", mount);
    assert_limits(NONE, NONE);
}

static void what_cannot_be_read_sets_no_limit(void **state)
{
    (void)state;
    assert_limits(NONE, NONE);
    join("\n0\n0:\n0::/a\n", "\n - \n1 - cgroup2\n- cgroup2 a b\n" VERSION_2_MOUNT);
    put("/sys/fs/cgroup/a/memory.max", "");
    put("/sys/fs/cgroup/a/cpu.max", "100000\n");
    put("/sys/fs/cgroup/cpu.max", "100000 0\n");
    put("/sys/fs/cgroup/memory.max", "1073741824\n");
    assert_limits(ND_GIB, NONE);
}

static nd_device cpu_facts(void)
{
    nd_device *device = NULL;
    assert_ok(nd_device_open(ND_BACKEND_CPU, 0, &device));
    assert_non_null(device);
    const nd_device facts = *device;
    device->close(device);
    return facts;
}

static void the_cpu_device_keeps_within_the_limits(void **state)
{
    (void)state;
    unsetenv("OMP_NUM_THREADS");
    omp_set_num_threads(4);
    assert_int_equal(cpu_facts().processors, 4);

    join("0::/numd.service\n", VERSION_2_MOUNT);
    put("/sys/fs/cgroup/numd.service/memory.max", "268435456\n");
    put("/sys/fs/cgroup/numd.service/cpu.max", "150000 100000\n");
    assert_int_equal(nd_host_memory(), 256 * ND_MIB);
    assert_int_equal(cpu_facts().memory, 128 * ND_MIB);
    assert_int_equal(cpu_facts().processors, 2);

    setenv("OMP_NUM_THREADS", "4", 1);
    assert_int_equal(cpu_facts().processors, 4);
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, make_root, remove_root)

int main(void)
{
    const struct CMUnitTest cases[] = {
        CASE(the_tightest_of_a_unit_and_its_ancestors_counts),
        CASE(a_container_sees_its_group_as_the_top),
        CASE(version_1_has_a_group_for_each_controller),
        CASE(a_mount_may_hold_only_part_of_a_hierarchy),
        CASE(what_cannot_be_read_sets_no_limit),
        CASE(the_cpu_device_keeps_within_the_limits),
    };
    return cmocka_run_group_tests(cases, NULL, NULL);
}
