"""What Lightning's Trainer has to remember, besides the model, the optimizers and the data.

It is laid out like one of Lightning's checkpoints, since `on_save_checkpoint` hooks add to it.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

# A dict with this one key stands for a tensor of the model, which the run holds already.
_WEIGHT = "numd weight"
# These are the arguments of `self.log` that Lightning keeps, and wants the same at each call.
_LOG_ARGUMENTS = ("name", "prog_bar", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
_LOG_SUMS = ("value", "cumulated_batch_size")


def progress_of(trainer: Any) -> dict[str, Any]:
    module, datamodule = trainer.lightning_module, trainer.datamodule
    weights = module.state_dict()
    keys = {id(tensor): (key, tensor) for key, tensor in weights.items()}
    loops = trainer.fit_loop.state_dict()
    del loops["state_dict"]  # It has only the loaders' states.
    checkpoint = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "state_dict": weights,
        "loops": {"fit_loop": loops},
        "callbacks": {c.state_key: state for c in trainer.callbacks if (state := c.state_dict())},
        "optimizer_states": [],
        "lr_schedulers": [],
    }
    trainer.precision_plugin.on_save_checkpoint(checkpoint)
    for callback in trainer.callbacks:
        callback.on_save_checkpoint(trainer, module, checkpoint)
    module.on_save_checkpoint(checkpoint)
    return {
        "checkpoint": _replaced(
            checkpoint, lambda value: {_WEIGHT: keys[id(value)][0]} if id(value) in keys else value
        ),
        "loops": loops,
        "should_stop": trainer.should_stop,
        "precision": trainer.precision_plugin.state_dict(),
        "datamodule": datamodule.state_dict() if datamodule is not None else None,
        "saved_at": {
            callback.state_key: callback._last_global_step_saved
            for callback in trainer.checkpoint_callbacks
            if hasattr(callback, "_last_global_step_saved")
        },
        # The fine-tuning callbacks switch these as they freeze and thaw layers.
        "tracks_statistics": {
            name: each.track_running_stats
            for name, each in module.named_modules()
            if hasattr(each, "track_running_stats")
        },
        "callback_metrics": dict(trainer.callback_metrics),
        "logged": _logged_sums(trainer),
        "torchmetrics": {
            name: [metric.update_count, metric.metric_state]
            for name, metric in _torchmetrics(module).items()
        },
    }


def load_progress(trainer: Any, saved: Mapping[str, Any]) -> None:
    """The model has been restored by now."""
    module, weights = trainer.lightning_module, trainer.lightning_module.state_dict()
    checkpoint = _replaced(
        saved["checkpoint"], lambda value: weights[value[_WEIGHT]] if _is_weight(value) else value
    )
    module.on_load_checkpoint(checkpoint)
    if saved["datamodule"]:
        trainer.datamodule.load_state_dict(saved["datamodule"])
    for callback in trainer.callbacks:
        callback.on_load_checkpoint(trainer, module, checkpoint)
        if state := checkpoint.get("callbacks", {}).get(callback.state_key):
            # ModelCheckpoint would forget its best scores in another folder, and by default each
            # launch has a new one.
            moved = "dirpath" in state and hasattr(callback, "dirpath")
            callback.load_state_dict({**state, "dirpath": callback.dirpath} if moved else state)
        if callback.state_key in saved["saved_at"]:
            callback._last_global_step_saved = saved["saved_at"][callback.state_key]
    trainer.precision_plugin.on_load_checkpoint(checkpoint)
    if saved["precision"]:
        trainer.precision_plugin.load_state_dict(saved["precision"])

    for name, tracks in saved["tracks_statistics"].items():
        module.get_submodule(name).track_running_stats = tracks
    _load_counters(trainer.fit_loop, saved["loops"])
    trainer.should_stop = saved["should_stop"]
    trainer.callback_metrics.update(saved["callback_metrics"])
    for name, metric in _torchmetrics(module).items():
        if name in saved["torchmetrics"]:
            metric._update_count, states = saved["torchmetrics"][name]
            vars(metric).update(states, _computed=None)


def load_logged_sums(trainer: Any, saved: Mapping[str, Any]) -> None:
    """Puts back the sums of `self.log(on_epoch=True)`, just before the epoch's next batch."""
    module, results = trainer.lightning_module, trainer.fit_loop.epoch_loop._results
    hook = module._current_fx_name
    for key, entry in saved["logged"].items():
        module._current_fx_name = entry["hook"]
        module.log(value=entry["sums"]["value"].clone(), batch_size=1, **entry["arguments"])
        vars(results[key]).update(entry["sums"])
    module._current_fx_name = hook
    if trainer.fit_loop.epoch_loop.batch_progress.current.ready:
        # An epoch's first batch would clear the sums.
        trainer._logger_connector._first_loop_iter = False


def _logged_sums(trainer: Any) -> dict[str, Any]:
    logged = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        meta = result.meta
        if meta.on_epoch and result.is_tensor and not result.has_reset:
            arguments = {name: getattr(meta, name) for name in _LOG_ARGUMENTS}
            arguments |= {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
            arguments["reduce_fx"] = meta.reduce_fx.__name__
            arguments["logger"] = None if meta.logger else False  # True warns if there is none.
            sums = {name: getattr(result, name) for name in _LOG_SUMS if hasattr(result, name)}
            logged[key] = {"hook": meta.fx, "arguments": arguments, "sums": sums}
    return logged


def _load_counters(fit_loop: Any, saved: Mapping[str, Any]) -> None:
    """As `fit_loop.load_state_dict`, but without telling the loops that they are restarting."""
    for path, state in saved.items():
        loop, _, name = path.rpartition(".")
        if name == "state_dict":
            attrgetter(loop)(fit_loop).on_load_checkpoint(state)
        else:
            attrgetter(path)(fit_loop).load_state_dict(state)


def _torchmetrics(module: torch.nn.Module) -> dict[str, Any]:
    """Their sums are not in a state_dict."""
    metric = sys.modules["torchmetrics"].Metric
    return {name: each for name, each in module.named_modules() if isinstance(each, metric)}


def _is_weight(value: Any) -> bool:
    return type(value) is dict and value.keys() == {_WEIGHT}


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts, in which `replace` has seen the tensors and their stand-ins."""
    if isinstance(value, Tensor) or _is_weight(value):
        return replace(value)
    if type(value) not in (dict, OrderedDict):
        return value
    return type(value)((key, _replaced(item, replace)) for key, item in value.items())
