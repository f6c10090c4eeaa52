"""Results that were recorded from bitsandbytes, and how far ours are from them."""

import json

import safetensors


def load_case(data, name):
    with safetensors.safe_open(data / f"vectors/bitsandbytes/{name}.safetensors", "pt") as file:
        names = file.keys()
        return json.loads(file.metadata()["case"]), {key: file.get_tensor(key) for key in names}


def relative_error(ours, theirs):
    return ((ours.double() - theirs).norm() / theirs.double().norm()).item()
