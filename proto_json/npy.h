/* The header of a .npy file: a magic string, a version, a length and a Python dict literal. */
#pragma once

#include "common/text.h"
#include "proto_json/format.h"

#define ND_NPY_LEAD_BYTES 8 /* the magic string and the version */

/* Checks the lead, and gives the size of the little-endian length that follows it. */
nd_status nd_npy_read_lead(const uint8_t lead[ND_NPY_LEAD_BYTES], size_t *length_bytes);
nd_status nd_npy_read_header(const nd_text *dict, nd_wire_tensor *tensor, bool *big_endian);

/* Appends all that comes before the data. */
nd_status nd_npy_write_header(nd_text *out, const nd_spec *spec);
