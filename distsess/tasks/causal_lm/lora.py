"""Low-rank adapters, by peft."""

import copy
import re
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator
from torch import Tensor

from distsess.config.sections import Count, NonNegative, Positive, Section
from distsess.errors import InputError, one_line
from distsess.formats.source import MAX_NAME
from distsess.tasks.causal_lm.pretrained import installed

_Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME)]


class Lora(Section):
    rank: Annotated[Count, Field(le=16384)] = 16
    """Of each adapted layer's change."""
    alpha: Positive | None = None
    """The change is multiplied by `alpha / rank`. Null is twice the rank."""
    dropout: Annotated[NonNegative, Field(lt=1)] = 0.0
    """On the adapter's input."""
    targets: _Name | Annotated[list[_Name], Field(min_length=1)] = "all-linear"
    """`all-linear` is every linear layer but the output, with any router and experts. Or a list of
    the ends of their names, such as `[q_proj, v_proj]`, or a regular expression."""

    @model_validator(mode="after")
    def _has_an_alpha(self) -> Self:
        vars(self)["alpha"] = self.alpha or 2.0 * self.rank  # so that the recipe holds the number
        return self


def with_adapter(model: Any, lora: Lora, base: Mapping[str, Any], training: bool) -> Any:
    """Freezes `model`. `base` has the name and the revision that an exported adapter gives."""
    peft = installed("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.targets,
    )
    _check_targets(model, lora)
    model.name_or_path = base["name"]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out is set to")  # peft mends it itself
            adapted = peft.get_peft_model(model, config, revision=base["revision"]).train(
                model.training
            )
    except (ValueError, re.error) as error:
        if "lora_dropout" in str(error):
            raise InputError(
                "task.lora.dropout: peft has none for the experts of a mixture. Set it to 0, or "
                "name only other layers in task.lora.targets."
            ) from None
        raise _refusal(model, one_line(error).removeprefix("ValueError: ")[:200]) from None
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if ends[0].weight is ends[1].weight and any(hasattr(end, "base_layer") for end in ends):
        raise InputError(
            "task.lora.targets: the embedding and the output layer share their weight, so an "
            "adapter on either could not be merged. Leave them out."
        )
    if training:
        from distsess.tasks.causal_lm.lora_layer import add_in_place

        add_in_place(adapted)
    return adapted


def _check_targets(model: Any, lora: Lora) -> None:
    """peft passes a misspelt name over. It has names of its own for experts that are one tensor."""
    if isinstance(lora.targets, list) and all(weight.ndim < 3 for weight in model.parameters()):
        layers = [f".{name}" for name, _ in model.named_modules()]
        for target in lora.targets:
            if not any(layer.endswith(f".{target}") for layer in layers):
                raise _refusal(model, f"no layer's name ends in {target!r}")


def _refusal(model: Any, cause: str) -> InputError:
    modules = model.named_modules()
    kinds = {name.rpartition(".")[2] for name, m in modules if _is_matrix(m)}
    return InputError(f"task.lora.targets: {cause}; choose from {', '.join(sorted(kinds))}")


def _is_matrix(module: Any) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2


def merged(model: Any, weights: Mapping[str, Tensor] | None) -> tuple[Any, Any]:
    """A plain copy with the adapter added in, and likewise `weights`, some of its whole layers."""
    model = copy.deepcopy(model)
    if weights is None:
        return model.merge_and_unload(), None
    model.load_state_dict(weights, strict=False, assign=True)
    for name in {name.partition(".lora_")[0] for name in weights if ".lora_" in name}:
        model.get_submodule(name).merge()
    state = model.state_dict()
    return model.unload(), {
        name.removeprefix("base_model.model.").replace(".base_layer", ""): state[name]
        for name in weights
        if ".lora_" not in name
    }
