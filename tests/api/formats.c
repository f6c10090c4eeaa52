/* The four wire formats coming in and going out, and how one of them is chosen. */
#include "tests/api/harness/api.h"

static const char *const all_media[] = {MEDIA_JSON, MEDIA_NPY, MEDIA_SAFETENSORS, MEDIA_RAW};

static void assert_stores(api_body body, const char *query, api_tensor wanted)
{
    assert_json(assert_status(PUT(text("/v1/buffers/x%s", query), body), 201),
                "{'name': 'x', 'dtype': '%s', 'shape': [%s], 'bytes': %zu}",
                dtypes[wanted.dtype].name, wanted.shape, wanted.bytes);
    assert_same(get_buffer("x"), wanted);
    assert_status(DELETE("/v1/buffers/x"), 204);
}

static void assert_travels_every_way(api_tensor x)
{
    assert_stores(json("%s", json_tensor(x)), "", x);
    assert_stores(SAFETENSORS({"any name", x}), "", x);
    assert_stores(raw(x), text("?%s", raw_query(x)), x);
    if (dtypes[x.dtype].numpy) assert_stores(npy(x), "", x);

    put_buffer("out", x);
    for (size_t i = 0; i < ND_COUNT(all_media); i++) {
        const api_reply reply = GET("/v1/buffers/out", .accept = all_media[i]);
        if (x.dtype == BF16 && !strcmp(all_media[i], MEDIA_NPY))
            assert_refused(reply, "not_acceptable", "bf16");
        else
            assert_same(tensor_of(assert_media(reply, all_media[i])), x);
    }
}

static void every_dtype_travels_in_every_format(void)
{
    for (api_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
        assert_travels_every_way(random_tensor(dtype, "2,3,5", dtype));
}

static void scalars_empty_tensors_and_eight_dimensions_travel_too(void)
{
    for (const char *const *shape = WORDS("", "1", "0", "0,3", "3,0,2", "2,1,2,1,2,1,2,3"); *shape;
         shape++)
        assert_travels_every_way(random_tensor(F32, *shape, 1));
}

static void dtypes_have_long_names(void)
{
    for (api_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        const api_tensor x = random_tensor(dtype, "3", 2);
        assert_stores(raw(x), text("?dtype=%s&shape=3", dtypes[dtype].long_name), x);
    }
}

static void raw_replies_are_described_by_headers(void)
{
    put_zeros("matrix", I16, "2,3");
    const api_reply reply = GET("/v1/buffers/matrix", .accept = MEDIA_RAW);
    assert_header(reply, "X-Numd-Dtype", "i16");
    assert_header(reply, "X-Numd-Shape", "2,3");

    put_buffer("scalar", TENSOR(F64, "", 7));
    assert_false(has_header(GET("/v1/buffers/scalar", .accept = MEDIA_RAW), "X-Numd-Shape"));
}

static void a_shape_in_the_query_may_be_json(void)
{
    const api_tensor x = random_tensor(F32, "2,3", 3);
    assert_stores(raw(x), "?dtype=f32&shape=[2,3]", x);
    assert_stores(raw(x), "?dtype=f32&shape=%5B2%2C%203%5D", x);
}

static void npy_comes_in_any_version_byte_order_and_memory_order(void)
{
    const api_npy_style styles[] = {{.version = 2},
                                    {.version = 3},
                                    {.big_endian = true},
                                    {.fortran_order = true},
                                    {.big_endian = true, .fortran_order = true}};
    for (api_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        const api_tensor x = random_tensor(dtype, "2,3,5", 4);
        for (size_t i = 0; dtypes[dtype].numpy && i < ND_COUNT(styles); i++)
            assert_stores(styled_npy(x, styles[i]), "", x);
    }
}

static void fortran_order_is_column_major(void)
{
    const api_body columns = npy_file(1, "{'shape': (2, 3), 'fortran_order': True, 'descr': '<f4'}",
                                      raw(TENSOR(F32, "6", 1, 4, 2, 5, 3, 6)));
    assert_stores(columns, "", TENSOR(F32, "2,3", 1, 2, 3, 4, 5, 6));
    assert_stores(columns, "?dtype=i16", TENSOR(I16, "2,3", 1, 2, 3, 4, 5, 6));
}

static void unsigned_integers_are_widened(void)
{
    const api_body bits = raw(TENSOR(I16, "4", 1, 0, -1, -1));
    const char *dict = "{'shape': (%d,), 'fortran_order': False, 'descr': '<u%d'}";
    const api_tensor from_u16 = TENSOR(I32, "4", 1, 0, 65535, 65535),
                     from_u32 = TENSOR(I64, "2", 1, 4294967295.0);
    assert_stores(npy_file(1, text(dict, 4, 2), bits), "", from_u16);
    assert_stores(npy_file(1, text(dict, 2, 4), bits), "?dtype=f64",
                  TENSOR(F64, "2", 1, 4294967295.0));
    assert_stores(
        safetensors_file("{'x': {'dtype': 'U32', 'shape': [2], 'data_offsets': [0, 8]}}", bits), "",
        from_u32);
    assert_stores(json("{'dtype': 'uint16', 'data': [1, 0, 65535, 65535]}"), "", from_u16);
    assert_stores(json("{'dtype': 'u64', 'data': [1, 4294967295]}"), "", from_u32);

    assert_refused(PUT("/v1/buffers/x", npy_file(1, text(dict, 1, 8), bits)), "bad_argument",
                   "element 0 is 18446744069414584321");
    assert_refused(PUT("/v1/buffers/x", json("{'dtype': 'u16', 'data': [1, 65536]}")),
                   "bad_argument", "item [1]: 65536 does not fit u16");
    assert_refused(PUT("/v1/buffers/x", json("{'dtype': 'u64', 'data': [-1]}")), "bad_argument",
                   "-1 does not fit u64");
    assert_string_equal(buffer_names(), "");
}

static void an_inference_request_may_be_unsigned(void)
{
    const char *request = "{'inputs': [{'name': 'a', 'datatype': 'UINT16', 'shape': [1, 1], %s}]}";
    const char *path = "/v2/models/cholesky/infer";
    const api_body head = json(request, "'parameters': {'binary_data_size': 2}");
    const api_reply replies[] = {
        POST(path, json(request, "'data': [40000]")),
        POST(path, joined(head, raw(TENSOR(I16, "1", 40000 - 65536))),
             .headers = {text("Inference-Header-Content-Length: %zu", head.length)})};
    for (size_t i = 0; i < ND_COUNT(replies); i++) {
        const cJSON *outputs =
            cJSON_GetObjectItem(parse_json(assert_status(replies[i], 200).body), "outputs");
        assert_true(cJSON_GetObjectItem(outputs->child, "data")->child->valuedouble == 200);
    }
}

static void a_large_foreign_npy_is_put_in_order(void)
{
    this_case_is_large();
    const api_tensor x = random_tensor(F64, "3,701,599", 5);
    assert_stores(styled_npy(x, (api_npy_style){.big_endian = true, .fortran_order = true}), "", x);
}

static void safetensors_may_be_unaligned_and_in_any_order(void)
{
    const api_tensor bytes = TENSOR(U8, "3", 1, 2, 3), wide = TENSOR(F64, "2", 0.1, -0.2);
    const api_body file =
        safetensors_file("{'wide': {'dtype': 'F64', 'shape': [2], 'data_offsets': [3, 19]},"
                         " '__metadata__': {'format': 'pt'},"
                         " 'bytes': {'data_offsets': [0, 3], 'shape': [3], 'dtype': 'U8'}}   ",
                         joined(raw(bytes), raw(wide)));
    assert_status(POST("/v1/buffers", file), 200);
    assert_string_equal(buffer_names(), "bytes wide");
    assert_same(get_buffer("bytes"), bytes);
    assert_same(get_buffer("wide"), wide);
}

static void an_unlabelled_body_is_known_by_its_first_bytes(void)
{
    const api_tensor x = random_tensor(F32, "2,2", 6);
    const api_body bodies[] = {json(" \n%s", json_tensor(x)), npy(x), SAFETENSORS({"x", x})};
    const char *const labels[] = {NULL, "application/x-www-form-urlencoded", "text/plain",
                                  MEDIA_RAW};
    for (size_t body = 0; body < ND_COUNT(bodies); body++)
        for (size_t label = 0; label < ND_COUNT(labels); label++)
            assert_stores(labelled(bodies[body], labels[label]), "", x);
}

/* A safetensors file begins with its header's length, whose low byte can be any character. */
static void safetensors_is_not_mistaken_for_json(void)
{
    const api_tensor x = TENSOR(U8, "1", 9);
    const char *entry = "{'x':{'dtype':'U8','shape':[1],'data_offsets':[0,1]}}";
    const int lengths[] = {'{', '[', 256 + ' ', 0xfeff};
    for (size_t i = 0; i < ND_COUNT(lengths); i++)
        assert_stores(labelled(safetensors_file(text("%-*s", lengths[i], entry), raw(x)), NULL), "",
                      x);
}

static void raw_is_never_guessed(void)
{
    const api_tensor x = TENSOR(F32, "4", 1.1, 2.2, 3.3, 4.4);
    assert_refused(PUT("/v1/buffers/x", raw(x)), "bad_request");
    assert_refused(PUT("/v1/buffers/x", labelled(raw(x), NULL)), "bad_request");
    assert_refused(PUT("/v1/buffers/x?dtype=f32&shape=4", labelled(raw(x), NULL)), "bad_request");
}

static void raw_bytes_may_look_like_another_format(void)
{
    assert_stores(labelled(json("[1]"), MEDIA_RAW), "?dtype=u8&shape=3",
                  TENSOR(U8, "3", '[', '1', ']'));
}

static void a_media_type_may_have_parameters_and_capitals(void)
{
    const api_tensor x = TENSOR(F64, "1", 5);
    assert_stores(labelled(json("[5]"), "application/json; charset=utf-8"), "", x);
    assert_stores(labelled(raw(x), "Application/Octet-Stream"), "?dtype=f64&shape=1", x);
}

static void a_reply_takes_accept_else_the_requests_format_else_json(void)
{
    const api_tensor a = TENSOR(F32, "1,1", 4);
    const api_body bodies[] = {json("{'a': [[4]]}"), npy(a), SAFETENSORS({"a", a}), raw(a)};
    for (size_t in = 0; in < ND_COUNT(bodies); in++) {
        const bool is_raw = !strcmp(bodies[in].type, MEDIA_RAW);
        const char *path = text("/v1/ops/cholesky%s", is_raw ? "?dtype=f32&shape=1,1" : "");
        assert_media(POST(path, bodies[in], .accept = "*/*"), bodies[in].type);
        if (!is_raw) assert_media(POST(path, labelled(bodies[in], NULL)), bodies[in].type);
        for (size_t out = 0; out < ND_COUNT(all_media); out++)
            assert_media(assert_status(POST(path, bodies[in], all_media[out]), 200),
                         all_media[out]);
    }
    put_buffer("a", a);
    assert_media(GET("/v1/buffers/a"), MEDIA_JSON);
    assert_media(POST("/v1/ops/cholesky?a=@a"), MEDIA_JSON);
}

static void accept_may_be_a_weighted_list(void)
{
    put_zeros("x", F32, "2");
    assert_media(GET("/v1/buffers/x", .accept = "text/html, " MEDIA_NPY), MEDIA_NPY);
    assert_media(GET("/v1/buffers/x", .accept = MEDIA_JSON ";q=0.2, " MEDIA_NPY), MEDIA_NPY);
    assert_media(GET("/v1/buffers/x", .accept = "text/html, */*;q=0.8"), MEDIA_JSON);
    assert_refused(GET("/v1/buffers/x", .accept = "image/png"), "not_acceptable");
}

static void errors_are_json_whatever_was_asked_for(void)
{
    for (size_t i = 0; i < ND_COUNT(all_media); i++)
        assert_refused(POST("/v1/ops/cholesky", npy(TENSOR(F32, "1,1", -1)), all_media[i]),
                       "not_positive_definite");
}

static void every_format_may_be_chunked(void)
{
    const api_tensor x = random_tensor(F32, "300,100", 7);
    const api_request requests[] = {{"/v1/buffers/x", json("%s", json_tensor(x))},
                                    {"/v1/buffers/x", npy(x)},
                                    {"/v1/buffers/x", SAFETENSORS({"x", x})},
                                    {"/v1/buffers/x?dtype=f32&shape=300,100", raw(x)}};
    for (size_t i = 0; i < ND_COUNT(requests); i++) {
        assert_status(PUT(requests[i].path, requests[i].body, .chunked = true), 201);
        assert_same(get_buffer("x"), x);
        assert_status(DELETE("/v1/buffers/x"), 204);
    }
}

/* Each chunk reaches the decoder as a piece of its own, however the network groups them. */
static void a_body_may_come_a_byte_at_a_time(void)
{
    const api_tensor x = random_tensor(F64, "2,3", 8);
    const api_body bodies[] = {json("\xef\xbb\xbf%s", json_tensor(x)), SAFETENSORS({"x", x}),
                               styled_npy(x, (api_npy_style){.big_endian = true})};
    for (size_t i = 0; i < ND_COUNT(bodies); i++) {
        api_wire *wire = HEAD_ONLY("PUT", text("/v1/buffers/%zu", i), labelled(bodies[i], NULL),
                                   .chunked = true);
        while (wire->unsent.length)
            assert_true(wire_write(wire, "1\r\n") && wire_send(wire, 1) &&
                        wire_write(wire, "\r\n"));
        wire_write(wire, "0\r\n\r\n");
        assert_status(wire_reply(wire), 201);
        assert_same(get_buffer(text("%zu", i)), x);
    }
}

int main(void)
{
    const api_case cases[] = {
        CASE(every_dtype_travels_in_every_format),
        CASE(scalars_empty_tensors_and_eight_dimensions_travel_too),
        CASE(dtypes_have_long_names),
        CASE(raw_replies_are_described_by_headers),
        CASE(a_shape_in_the_query_may_be_json),
        CASE(npy_comes_in_any_version_byte_order_and_memory_order),
        CASE(fortran_order_is_column_major),
        CASE(unsigned_integers_are_widened),
        CASE(an_inference_request_may_be_unsigned),
        CASE(a_large_foreign_npy_is_put_in_order),
        CASE(safetensors_may_be_unaligned_and_in_any_order),
        CASE(an_unlabelled_body_is_known_by_its_first_bytes),
        CASE(safetensors_is_not_mistaken_for_json),
        CASE(raw_is_never_guessed),
        CASE(raw_bytes_may_look_like_another_format),
        CASE(a_media_type_may_have_parameters_and_capitals),
        CASE(a_reply_takes_accept_else_the_requests_format_else_json),
        CASE(accept_may_be_a_weighted_list),
        CASE(errors_are_json_whatever_was_asked_for),
        CASE(every_format_may_be_chunked),
        CASE(a_body_may_come_a_byte_at_a_time),
    };
    return run_cases(cases, NULL);
}
