"""For each page, what it takes for granted, and what its examples must have done.

A walk is given a Reader, and what it leaves unread is run after it. Not every page needs one.
"""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

MATRIX = np.array([[4.0, 2.0], [2.0, 3.0]])
VECTOR = np.array([1.0, 2.0])
SOLUTION = np.linalg.solve(MATRIX, VECTOR)
CURL_REFUSED = 22

# Around libnumd.md's fragment. Its gradient is that of a parabola whose lowest point is 0.25.
TRAINING_PROGRAM = """\
#include <numd.h>

static numd_client *client;

static void compute(numd_tensor *gradient)
{
    if (!numd_get_into(client, "w", gradient)) *(float *)gradient->data -= 0.25f;
}

int main(void)
{
    float value = 0;
    numd_tensor gradient = {NUMD_F32, 1, {1}, &value};
    if (numd_open(NULL, NULL, NULL, &client) || numd_put(client, "w", &gradient)) return 1;
    FRAGMENT
    numd_close(client);
    return status;
}
"""


def small_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))


def small_batches(count):
    return [(torch.randn(4, 8), torch.randint(4, (4,))) for _ in range(count)]


def loss_of(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def small_gpt2(layers):
    transformers = pytest.importorskip("transformers")
    sizes = dict(n_layer=layers, n_head=2, n_embd=64, n_positions=8, vocab_size=32)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def assert_near(ours, exact, share):
    """As near as quantization leaves it."""
    assert (ours.float() - exact).norm() <= share * exact.norm()


def assert_optimizer_trains(page):
    model, optimizer, [batch] = page.names["model"], page.names["optimizer"], small_batches(1)
    before = loss_of(model, batch)
    before.backward()
    optimizer.step()
    assert loss_of(model, batch) < before


def readme(page):
    page.names.update(model=small_model(), batches=small_batches(5), loss_of=loss_of)
    page.swaps["steps(1000)"] = "steps(5)"
    small_gpt2(layers=1).save_pretrained("my-model")
    page.run()
    assert_close(np.load("factor.npy"), np.linalg.cholesky(MATRIX))
    weights = load_file("my-model-nf4/model.safetensors")
    assert weights["transformer.h.0.mlp.c_fc.weight"].dtype == torch.uint8
    assert page.names["run"].checkpoints[-1] == 5


def api(page):
    forms = page.take('{"buffer": "kernel"}').text.splitlines()
    with page.daemon.client("default") as client:
        client.put("kernel", MATRIX)
        for form in forms:
            url = f"{page.daemon.url}/v1/buffers/copy"
            subprocess.run(["curl", "-X", "PUT", url, "-d", form], check=True)
            assert client.get("copy").tolist() == MATRIX.tolist()

    np.save("b.npy", VECTOR)
    for words in ("/v1/programs", "not_positive_definite"):
        page.run_block(page.take(words), status=CURL_REFUSED)
    assert np.load("x.npy") == pytest.approx(SOLUTION, rel=1e-5)


def numctl(page):
    np.savetxt("covariance.csv", MATRIX, delimiter=",")
    np.save("kernel.npy", MATRIX)
    Path("stiffness.mtx").write_text("%%MatrixMarket matrix array real symmetric\n2 2\n4\n2\n3\n")
    np.savetxt("load.csv", VECTOR)
    np.savetxt("b.csv", VECTOR)
    page.run(before="numctl put net")
    assert_close(np.load("factor.npy"), np.linalg.cholesky(MATRIX))
    assert page.printed.count("-0.12") == 2

    weights = small_model().state_dict()
    save_file(weights, "model.safetensors")
    save_file({name: torch.ones_like(w) for name, w in weights.items()}, "grads.safetensors")
    page.run()
    assert_close(load_file("run.safetensors")["net/0.bias"], weights["0.bias"] - 1e-3)


def libnumd(page):
    fragment = page.take("numd_definition_new")
    page.run_block(fragment._replace(text=TRAINING_PROGRAM.replace("FRAGMENT", fragment.text)))
    assert page.client.optimizer("train").steps == 1000
    assert page.client.get("w") == pytest.approx([0.25], abs=0.01)


def checkpoints(page):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("accelerate")
    model = small_gpt2(layers=6)
    model.save_pretrained("distilgpt2")
    page.swaps["58: from 336.5 MiB to 195.4 MiB"] = "…"  # ours is far narrower
    page.run()
    assert_near(
        load_file("floats/model.safetensors")["transformer.h.0.mlp.c_fc.weight"],
        model.transformer.h[0].mlp.c_fc.weight,
        0.12,
    )
    assert Path("single/config.json").exists()
    loaded = page.names["model"]
    tokens = torch.arange(8)[None]
    assert_near(loaded(tokens.to(loaded.device)).logits.cpu(), model(tokens).logits, 0.25)


def interop(page):
    pytest.importorskip("tritonclient.http")
    page.run()
    assert "/v1/ops/cholesky" in json.loads(Path("numd.json").read_text())["paths"]


def linear_algebra(page):
    for code in ("bad_argument", '"singular"'):
        page.run_block(page.take(code), status=CURL_REFUSED)


def low_memory(page):
    page.names["model"] = small_model()
    page.run()
    assert_optimizer_trains(page)


def snapshots(page):
    page.run(before="alice ls")
    snapshot = Path("state/alice.snapshot.safetensors")
    whole = snapshot.read_bytes()

    page.daemon.stop()
    snapshot.write_bytes(whole[:-1] + b"\xff")
    page.daemon.start()
    page.run(before="load_file", status=1)

    snapshot.write_bytes(whole)
    page.run()
    assert page.names["weights"].tolist() == [1, 2, 3]


def programs(page):
    page.run(before="solve.json")
    assert page.client.get("L").tolist() == [[2, 0], [1, 3]]
    page.client.delete("L")
    page.run()
    assert page.client.get("L").tolist() == [[2, 0], [1, 3]]


def pruning(page):
    model = small_model()
    w, gradients = np.float32(torch.randn(100)), np.float32(torch.randn(256, 100))
    page.names.update(model=model, loader=small_batches(64), w=w, gradients=gradients)
    page.run(before="mul_(mask)")
    torch.nn.init.ones_(model[0].weight)  # as if training had moved them
    page.run()
    alive = torch.cat([model[i].weight.flatten() != 0 for i in (0, 2)])
    assert alive.float().mean().item() == pytest.approx(0.2, abs=0.01)
    assert np.count_nonzero(page.names["weights"]) == page.names["mask"].sum() == 50


def python(page):
    page.names["model"] = model = small_model()
    page.run(before="except numd.Restarted")
    assert_close(page.client.get("best/0.bias"), model[0].bias.detach().numpy())
    page.daemon.restart()
    page.run()
    assert page.names["run"].steps == 1
    assert_close(page.names["c"].get("w"), page.names["weights"])


def ops(page):
    weight, x = torch.randn(16, 64), torch.randn(4, 64)
    page.names.update(weight=weight, x=x)
    from_bitsandbytes = page.take("import bitsandbytes")
    assert_near(page.names["y"], weight, 0.12)
    page.run(before="linear_int8")
    assert_near(page.names["y"], x @ weight.T, 0.15)
    page.run(before="spmm")
    assert_near(page.names["y"], x @ weight.T, 0.02)

    np.save("weights.npy", np.float32(torch.randn(4096)))
    grads = [torch.ones(4), torch.full((4,), 10.0)]
    page.names.update(rows=[1, 1], columns=[2, 2], values=[3, 4], grads=grads)
    page.run()
    assert page.client.get("h")[1, 2] == 7
    assert_close(grads[1], torch.ones(4))

    pytest.importorskip("bitsandbytes")  # last, so that the rest is checked without it
    page.run_block(from_bitsandbytes)
    assert_near(page.names["y"], weight, 0.12)


def security(page):
    page.swaps["gpu1"] = "localhost"


def workers(page):
    block = page.take("workers=4")
    given = {"batches": small_batches(8), "loss_of": loss_of}
    team = [given | {"model": small_model(), "rank": rank} for rank in range(4)]
    with ThreadPoolExecutor(len(team)) as pool:
        list(pool.map(lambda names: page.run_python(block, names), team))
    for names in team:
        assert names["optimizer"].steps == 2
        assert_close(names["model"].state_dict(), team[0]["model"].state_dict(), rtol=0, atol=0)


def torch_(page):
    page.names.update(model=small_model(), batches=small_batches(8), loss_of=loss_of)
    page.run(before="resume=True")
    assert page.names["optimizer"].steps == 8
    page.run()
    assert page.client.optimizer("tune").steps == 8


def runs(page):
    dataset = torch.utils.data.TensorDataset(torch.randn(16, 8), torch.randint(4, (16,)))
    page.names.update(model=small_model(), batches=small_batches(20), dataset=dataset)
    page.names["loss_of"] = loss_of
    page.swaps |= {"1000": "20", "from_step=600": "from_step=20"}
    page.run(before="DataLoader")
    trained = {key: tensor.clone() for key, tensor in page.names["model"].state_dict().items()}
    page.run(before="from_step")
    assert page.printed.count("an epoch has ended") == 3
    page.run()
    assert page.names["run"].step == 20
    assert_close(page.names["model"].state_dict(), trained, rtol=0, atol=0)
    assert_close(load_file("model.safetensors"), trained, rtol=0, atol=0)


def trainers(page):
    pytest.importorskip("accelerate")
    arguments = pytest.importorskip("transformers").TrainingArguments(
        "tuned", max_steps=2, use_cpu=True, save_strategy="no", report_to=[]
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
    page.names.update(model=small_gpt2(1), arguments=arguments, data=data)
    page.run(before="lightning")

    class Module(pytest.importorskip("lightning").LightningModule):
        def training_step(self, batch):
            return loss_of(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module = Module()
    module.model = small_model()
    page.names.update(module=module, loader=torch.utils.data.DataLoader(small_batches(4), None))
    page.run()
    listed = json.loads(subprocess.check_output(["curl", f"{page.daemon.url}/v1/runs"]))["runs"]
    assert {run["name"]: run["step"] for run in listed} == {"tune": 2, "fit": 12}


WALKS = {
    "README.md": readme,
    "docs/guide/checkpoints.md": checkpoints,
    "docs/guide/libnumd.md": libnumd,
    "docs/guide/linear-algebra.md": linear_algebra,
    "docs/guide/low-memory.md": low_memory,
    "docs/guide/numctl.md": numctl,
    "docs/guide/ops.md": ops,
    "docs/guide/programs.md": programs,
    "docs/guide/pruning.md": pruning,
    "docs/guide/python.md": python,
    "docs/guide/runs.md": runs,
    "docs/guide/torch.md": torch_,
    "docs/guide/trainers.md": trainers,
    "docs/guide/workers.md": workers,
    "docs/operate/security.md": security,
    "docs/operate/snapshots.md": snapshots,
    "docs/reference/api.md": api,
    "docs/reference/interop.md": interop,
}
