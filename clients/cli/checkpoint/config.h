/* The part of a model's config.json that tells transformers which layers have four bits. */
#pragma once

#include "clients/cli/checkpoint/rewrite.h"

#define ND_CONFIG_FILE "config.json"
#define ND_QUANTIZATION_KEY "quantization_config"

/* Fails unless the config is that of a model of floats, of a kind that is known. */
nd_status nd_config_check(const cJSON *config);
/* Makes config describe the output of a job whose plan is made, and whose kind is known. */
nd_status nd_config_add_quantization(const nd_rewrite *job, cJSON *config);
nd_status nd_config_drop_quantization(const nd_rewrite *job, cJSON *config);
/* A setting in which two configs show that they are not of one model, or else NULL. */
const char *nd_config_difference(const cJSON *ours, const cJSON *theirs);
