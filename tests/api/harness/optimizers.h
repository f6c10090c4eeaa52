/* Optimizers, their steps and their state files. */
#pragma once

#include "tests/api/harness/http.h"

const char *optimizer_path(const char *name);
/* Ends with NULL. */
const char *const *optimizer_names(void);

/* Both take JSON as json() does, are about the optimizer "run", and give any reply. */
#define DEFINE(...) PUT(RUN, json(__VA_ARGS__))
#define STEP(...) POST(RUN_STEP, json(__VA_ARGS__))
#define RUN "/v1/optimizers/run"
#define RUN_STEP RUN "/step"
#define RUN_STATE RUN "/state"

/* Stores the buffer "w" and creates "run" for it, with these single-quoted settings. */
void optimize(api_tensor w, const char *settings);
/* The reply is that of a step that was applied and has that number. */
api_reply assert_applied(api_reply reply, int step);
/* JSON that came as text in a header or in metadata, as a reply that can be judged. */
api_reply as_reply(const char *json_text);

/* A model with a parameter of each kind: "w" (f32), "h" (bf16) and the small "b" (f16). */
void put_model(void);
api_body model_gradients(int step);
/* Creates "run" for the model. */
void define_for_model(const char *settings);
/* Takes those steps, each with gradients of its own. */
void train(int first, int last);

/* The state file, with the parameters. */
api_body exported(const char *name);
bool has_tensor(api_body file, const char *name);
api_tensor tensor_in(api_body file, const char *name);
/* Copies of a file with one thing changed. NULL takes it out. */
api_body with_tensor(api_body file, const char *name, const api_tensor *tensor);
api_body with_metadata(api_body file, const char *key, const char *value);
/* The same names, dtypes, shapes and bits. */
void assert_same_tensors(api_body got, api_body wanted);
