"""Hugging Face's Trainer, with accelerate's wrapper and its checkpoints, beside torch.optim."""

import copy
from pydoc_data.topics import topics

import numd.torch
import pytest
import torch

transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
pytest.importorskip("accelerate")

TEXT = topics["assignment"]
CONTEXT = 16


def fine_tune(model, kind, options, tokens, folder, device, resume=None, **settings):
    """The loss of each step. Trainer moves the model to the device after the optimizer is made."""
    rows = torch.tensor(tokens[: 32 * CONTEXT]).view(-1, CONTEXT)
    arguments = transformers.TrainingArguments(
        folder,
        **{"max_steps": 4, "save_strategy": "no", **settings},
        per_device_train_batch_size=2,
        logging_steps=1,
        use_cpu=device == "cpu",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
    )
    optimizer = kind(model.parameters(), lr=1e-4, **options)
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=dataset, optimizers=(optimizer, None)
    )
    trainer.train(resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def tiny_gpt2(seed):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, n_positions=CONTEXT)
    config.update(dict(vocab_size=256, bos_token_id=0, eos_token_id=0))
    return transformers.GPT2LMHeadModel(config)


def test_checkpoint_and_resume(options, device, tmp_path):
    if options["transport"] == "map":
        options["transport"] = "auto"  # the model starts on the CPU
    task = (list(TEXT.encode()), tmp_path, device)
    settings = dict(gradient_accumulation_steps=2)
    theirs, ours, resumed = tiny_gpt2(0), tiny_gpt2(0), tiny_gpt2(1)
    expected = fine_tune(theirs, torch.optim.AdamW, {}, *task, **settings)
    settings |= dict(save_strategy="steps", save_steps=2)
    losses = fine_tune(ours, numd.torch.AdamW, options, *task, **settings)
    assert losses == pytest.approx(expected, abs=1e-4)

    final = copy.deepcopy(ours.state_dict())
    saved = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-4").to(device)
    torch.testing.assert_close(saved.state_dict(), final, rtol=0, atol=0)

    # The optimizer is at step 4 in numd, and the checkpoint takes it back to 2.
    options["resume"] = True
    again = fine_tune(
        resumed, numd.torch.AdamW, options, *task, tmp_path / "checkpoint-2", **settings
    )
    assert again == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(resumed.state_dict(), final, rtol=0, atol=1e-6)
    assert options["client"].optimizer("run").steps == 4


def hub_has(name):
    """Asks once: without a network, from_pretrained retries each file for minutes."""
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=5)
    except Exception:  # which kind depends on the hub's HTTP library
        return False
    return True


@pytest.fixture(scope="module")
def distilgpt2(daemon, tmp_path_factory):
    """A function that fine-tunes it afresh, and the losses that torch.optim gives."""
    name = "distilbert/distilgpt2"
    source = dict(local_files_only=not hub_has(name))
    try:
        pretrained = transformers.AutoModelForCausalLM.from_pretrained(name, **source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
    except OSError as cause:
        pytest.skip(f"{name} cannot be had: {cause}")
    pretrained.to(daemon.backend)
    tokens = tokenizer(TEXT[:3000])["input_ids"]
    task = (tokens, tmp_path_factory.mktemp("distilgpt2"), daemon.backend)

    def run(kind, options):
        return fine_tune(copy.deepcopy(pretrained), kind, options, *task, max_steps=3)

    return run, run(torch.optim.AdamW, {})


@pytest.mark.large
@pytest.mark.deploy
def test_distilgpt2(distilgpt2, options):
    run, expected = distilgpt2
    assert len(expected) == 3
    assert run(numd.torch.AdamW, options) == pytest.approx(expected, abs=1e-3)
