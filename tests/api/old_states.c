/* State files that earlier releases wrote, which every later one must open. */
#include "tests/api/harness/api.h"

/* Compiles a file of tests/fixtures in, and defines name() to give it. */
#define FIXTURE(name, path)                                                                        \
    __asm__(".pushsection .rodata\n" #name "_start: .incbin \"" FIXTURES "/" path "\"\n" #name     \
            "_end:\n.popsection");                                                                 \
    extern const char name##_start[], name##_end[];                                                \
    static api_body name(void)                                                                     \
    {                                                                                              \
        return (api_body){MEDIA_SAFETENSORS, name##_start,                                         \
                          (uintptr_t)name##_end - (uintptr_t)name##_start};                        \
    }

FIXTURE(master, "format1/master.safetensors")
FIXTURE(blockwise8, "format1/blockwise8.safetensors")
FIXTURE(static8, "format1/static8.safetensors")
FIXTURE(history, "format1/history.safetensors")
FIXTURE(next_step, "format1/next_step.safetensors")
FIXTURE(microadam, "format1/microadam.safetensors")
FIXTURE(mfac, "format1/mfac.safetensors")
FIXTURE(sparse_mfac, "format1/sparse_mfac.safetensors")
FIXTURE(next_window_step, "format1/next_window_step.safetensors")

static void assert_resumes(const char *name, api_body file, api_body next)
{
    const api_reply imported = assert_status(PUT(RUN_STATE, file), 201);
    assert_json(imported, "{'step': 3}");
    const cJSON *params = json_at(imported, "params");
    assert_non_null(params->child);
    for (const cJSON *each = params->child; each; each = each->next) {
        const char *param = each->valuestring;
        assert_same(get_buffer(param), tensor_in(file, param));
        put_buffer(text("%s.grad", param), tensor_in(next, text("%s/%s.grad", name, param)));
    }
    assert_applied(STEP("{'step': 4}"), 4);

    const api_body after = exported("run");
    for (const cJSON *each = params->child; each; each = each->next) {
        const char *param = each->valuestring, *copy = text("%s:master", param);
        assert_close(tensor_in(after, has_tensor(file, copy) ? copy : param),
                     tensor_in(next, text("%s/%s", name, param)), 2e-6);
    }
}

static void fp32_state_with_a_master_copy_resumes(void)
{
    assert_resumes("master", master(), next_step());
}

static void blockwise_state_resumes(void)
{
    assert_resumes("blockwise8", blockwise8(), next_step());
}

static void static_state_resumes(void)
{
    assert_resumes("static8", static8(), next_step());
}

static void a_history_of_norms_resumes(void)
{
    assert_resumes("history", history(), next_step());
}

static void microadam_resumes(void)
{
    assert_resumes("microadam", microadam(), next_window_step());
}

static void mfac_resumes(void)
{
    assert_resumes("mfac", mfac(), next_window_step());
}

static void sparse_mfac_resumes(void)
{
    assert_resumes("sparse_mfac", sparse_mfac(), next_window_step());
}

int main(void)
{
    const api_case cases[] = {
        CASE(fp32_state_with_a_master_copy_resumes),
        CASE(blockwise_state_resumes),
        CASE(static_state_resumes),
        CASE(a_history_of_norms_resumes),
        CASE(microadam_resumes),
        CASE(mfac_resumes),
        CASE(sparse_mfac_resumes),
    };
    return run_cases(cases, NULL);
}
