"""Small random models through numctl quantize and dequantize, as transformers loads them."""

import json
import re

import pytest
import torch
from daemons import ROOT
from safetensors.torch import load_file, save_file

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.large

# A config maps these names to its own. The widths suit bitsandbytes' kernels for the CPU.
SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}
BERT = {"intermediate_size": 128}
DECODERS = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2"], LLAMA),
    **dict.fromkeys(["gemma3_text", "phi3", "olmo2", "granite", "smollm3"], LLAMA),
    **dict.fromkeys(["olmo", "cohere", "stablelm", "phi", "starcoder2"], LLAMA),
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 128},
    "gpt2": {},
    "gpt_bigcode": {"multi_query": False},  # whose quantized file looks like GPT-2's
    "gpt_neo": {"attention_types": [[["global"], 1]]},
    "gptj": {"rotary_dim": 16},
    "gpt_neox": BERT,
    "bloom": {},
}
ENCODERS = {"bert": BERT, "roberta": BERT, "xlm-roberta": BERT, "distilbert": {"hidden_dim": 128}}
T5 = {"d_ff": 128, "d_kv": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0}
KNOWN = DECODERS | ENCODERS | {"t5": T5}


def auto(task):
    return getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")


def usual_task(kind):
    return "CausalLM" if kind in DECODERS else "MaskedLM" if kind in ENCODERS else "Seq2SeqLM"


def small_model(kind, task, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | TOKENS | KNOWN[kind] | settings)
    return auto(task).from_config(config).eval()


def output_of(model):
    tokens = torch.randint(3, 96, (8, 16), generator=torch.Generator().manual_seed(0))
    tokens[:, -1] = TOKENS["eos_token_id"]
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=tokens, **more)[0].double()


def error_of(model, exact):
    return ((output_of(model) - exact).norm() / exact.norm()).item()


def load_whole(task, folder):
    model, found = auto(task).from_pretrained(folder, device_map="cpu", output_loading_info=True)
    assert not found["missing_keys"] and not found["mismatched_keys"]
    return model


def four_bit_layers(model):
    return {name for name, layer in model.named_modules() if type(layer).__name__ == "Linear4bit"}


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, teams of threads would only wait for each other."""
    pytest.importorskip("accelerate")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def quantized(numctl, tmp_path):
    """quantized(model, *options) gives the folder of four bits. The floats are in `plain`."""

    def run(model, *options, **saving):
        model.save_pretrained(tmp_path / "plain", **saving)
        numctl("quantize", tmp_path / "plain", "-o", tmp_path / "nf4", *options)
        return tmp_path / "nf4"

    return run


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes")


def assert_as_good_as_theirs(task, folder, **theirs):
    ours, plain = load_whole(task, folder), folder.with_name("plain")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", **theirs
    )
    rival = auto(task).from_pretrained(plain, quantization_config=settings, device_map="cpu")
    exact = output_of(load_whole(task, plain))
    assert 0 < error_of(ours, exact) <= 1.2 * error_of(rival, exact)
    return four_bit_layers(ours), four_bit_layers(rival)


def test_every_kind_in_the_table_is_tried_and_documented():
    table = (ROOT / "clients/cli/checkpoint/kinds.c").read_text()
    assert set(" ".join(re.findall(r'^    \{"(.*?)"', table, re.MULTILINE)).split()) == set(KNOWN)
    page = (ROOT / "docs/guide/checkpoints.md").read_text()
    assert all(f"`{kind}`" in page for kind in KNOWN)


@pytest.mark.parametrize("kind", KNOWN)
def test_a_known_kind_runs_as_well_as_transformers_own(quantized, bnb, kind):
    task = usual_task(kind)
    ours, theirs = assert_as_good_as_theirs(task, quantized(small_model(kind, task)))
    assert ours == theirs


@pytest.mark.parametrize("kind", KNOWN)
def test_a_known_kind_comes_back_as_floats(quantized, numctl, tmp_path, kind):
    task = usual_task(kind)
    model, back = small_model(kind, task), tmp_path / "back"
    numctl("dequantize", quantized(model, max_shard_size="60KB"), "-o", back)
    weights = load_whole(task, back).state_dict()
    for name, weight in model.state_dict().items():
        assert (weights[name] - weight).norm() <= 0.12 * weight.norm(), name
    configs = [json.loads((tmp_path / f / "config.json").read_text()) for f in ("plain", "back")]
    assert configs[0] == configs[1]


# ---- Heads and prefixes ----

HEADS = ["classifier", "qa_outputs", "seq_relationship", "classification_head", "score", "decoder"]


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("bert", "SequenceClassification"),
        ("bert", "TokenClassification"),
        ("bert", "QuestionAnswering"),
        ("bert", "PreTraining"),
        ("roberta", "SequenceClassification"),
        ("distilbert", "SequenceClassification"),
        ("llama", "SequenceClassification"),
        ("llama", "QuestionAnswering"),
        ("gpt2", "TokenClassification"),
    ],
)
def test_a_task_head_stays_in_floats(quantized, bnb, kind, task):
    # transformers' own would quantize a narrow head, which its kernels for the CPU refuse.
    skipped = [*HEADS, "lm_head"]
    folder = quantized(small_model(kind, task))
    ours, theirs = assert_as_good_as_theirs(task, folder, llm_int8_skip_modules=skipped)
    assert ours == theirs


@pytest.mark.parametrize(
    "kind", ["llama", "gpt2", "gpt_neox", "bert", "roberta", "distilbert", "t5"]
)
@pytest.mark.parametrize("saved_bare", [True, False])
def test_one_checkpoint_loads_under_any_head(quantized, bnb, kind, saved_bare):
    """A head that it lacks is made new, in floats. The layer that is kept has either name."""
    model = small_model(kind, "" if saved_bare else usual_task(kind))
    weights = model.base_model.named_parameters()
    kept = next(k for k, w in weights if w.ndim == 2 and re.search(r"\.0\.", k))
    folder = quantized(model, "--keep", f"*{kept}")
    exact = output_of(model.base_model if kind != "t5" else load_whole("", folder.parent / "plain"))
    for task in ("", usual_task(kind), "SequenceClassification", "TokenClassification"):
        loaded = auto(task).from_pretrained(folder, device_map="cpu")
        assert output_of(loaded).isfinite().all()
        layers = [loaded.get_submodule(name) for name in four_bit_layers(loaded)]
        assert layers and all(layer.weight.quant_state is not None for layer in layers)
        if kind != "t5" or not task:
            assert error_of(loaded.base_model, exact) < 0.3


@pytest.mark.parametrize("tied", [True, False])
def test_the_output_head(quantized, numctl, bnb, tmp_path, tied):
    model = small_model("llama", "CausalLM", tie_word_embeddings=tied)
    assert_as_good_as_theirs("CausalLM", quantized(model))
    words = ["quantize", tmp_path / "plain", "-o", tmp_path / "head", "--only"]
    assert "not known to run" in numctl(*words, "*", status=1).stderr
    numctl(*words, "lm_head.weight", status=int(tied))
    if not tied:
        loaded = load_whole("CausalLM", tmp_path / "head")
        assert four_bit_layers(loaded) == {"lm_head"}
        assert error_of(loaded, output_of(model)) < 0.15


def test_a_kept_name_does_not_cover_other_layers(numctl, bnb, tmp_path):
    model, file = small_model("llama", "CausalLM"), tmp_path / "plain/model.safetensors"
    model.save_pretrained(file.parent)
    save_file(load_file(file) | {"proj.weight": torch.ones(4, 4)}, file.with_name("more"))
    file.with_name("more").replace(file)
    numctl("quantize", file.parent, "-o", tmp_path / "nf4")
    assert len(four_bit_layers(load_whole("CausalLM", tmp_path / "nf4"))) == 7


# ---- Options and layouts ----


def test_shards_of_bf16_with_nested_scales(quantized, bnb):
    model = small_model("qwen2", "CausalLM", num_hidden_layers=2).to(torch.bfloat16)
    folder = quantized(model, "--nested", max_shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_as_good_as_theirs("CausalLM", folder, bnb_4bit_use_double_quant=True)


def test_t5_with_gated_layers_in_half_precision(quantized, bnb):
    settings = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    folder = quantized(small_model("t5", "Seq2SeqLM", **settings).half())
    ours, theirs = assert_as_good_as_theirs("Seq2SeqLM", folder)
    assert ours == theirs


def test_a_single_file_gains_the_config_that_it_needs(numctl, bnb, tmp_path):
    small_model("t5", "Seq2SeqLM").save_pretrained(tmp_path / "plain")
    (tmp_path / "nf4").mkdir()
    numctl(
        "quantize", tmp_path / "plain/model.safetensors", "-o", tmp_path / "nf4/model.safetensors"
    )
    assert_as_good_as_theirs("Seq2SeqLM", tmp_path / "nf4")


def test_shards_that_transformers_quantized_come_back(numctl, bnb, tmp_path):
    """Its shards part a weight from its scales."""
    model = small_model("gpt2", "CausalLM")
    model.save_pretrained(tmp_path / "plain")
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load = auto("CausalLM").from_pretrained
    theirs = load(tmp_path / "plain", quantization_config=settings, device_map="cpu")
    theirs.save_pretrained(tmp_path / "nf4", max_shard_size="4KB")
    numctl("dequantize", tmp_path / "nf4", "-o", tmp_path / "back")
    assert error_of(load_whole("CausalLM", tmp_path / "back"), output_of(theirs)) < 0.01
