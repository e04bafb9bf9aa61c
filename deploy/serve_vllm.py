"""`make serve ENGINE=vllm`: the gateway with a vLLM of its own, set up as Compose would set it.

    python -m deploy.serve_vllm VLLM MODEL [the gateway's flags] [-- vLLM's flags]

The model's preset is used if it has one. Variables and flags override it.
"""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from gateway.commands.cli import split_arguments
from gateway.models.files import locate
from gateway.models.opening import default_model
from parsers.checkpoint import CheckpointError

PRESETS = Path(__file__).parent / "presets"
DEFAULTS = "BURSTGATE_REQUEST_DEFAULTS"
NGRAM = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}
MTP = {"method": "mtp", "num_speculative_tokens": 1}
FLAGS = ["--enable-prompt-tokens-details", "--structured-outputs-config", '{"backend": "xgrammar"}']

# Each family of models with recurrent layers shows them by other fields of its config.json.
_RECURRENT_FIELDS = ("linear_", "mamba_", "ssm_", "conv_L_cache", "hybrid_override_pattern")
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "recurrent"}


def preset_for(model: str) -> dict[str, str]:
    for path in sorted(PRESETS.glob("vllm-*.env")):
        preset = {name: value or "" for name, value in dotenv_values(path).items()}
        if preset["BURSTGATE_MODEL"].lower() == model.lower():
            print(f"Using the preset deploy/presets/{path.name}", file=sys.stderr)
            return preset
    return {}


def speculation_for(config: Mapping[str, Any]) -> str:
    """vLLM's `--speculative-config` for a model, or "off".

    A model's own draft layers come first. N-grams are reported to corrupt recurrent models' output.
    """
    config = {**config, **(config.get("text_config") or {})}
    if drafts := config.get("dspark_block_size"):  # these declare MTP layers too, but have none
        return json.dumps({"method": "dspark", "num_speculative_tokens": drafts})
    if config.get("mtp_num_hidden_layers") or config.get("num_nextn_predict_layers"):
        return json.dumps(MTP)
    layers = {*(config.get("layer_types") or ()), *(config.get("layers_block_type") or ())}
    if layers & _RECURRENT_LAYERS:
        return "off"
    # Granite's models have the mamba_ fields even when they list only attention layers.
    if layers != {"attention"} and any(name.startswith(_RECURRENT_FIELDS) for name in config):
        return "off"
    return json.dumps(NGRAM)


def main(vllm: str, model: str, *arguments: str) -> None:
    if Path(vllm).name != "vllm" or not Path(vllm).is_file():
        sys.exit(f"burstgate: VLLM has to be the path of a command named vllm, and is {vllm}.")
    beside = Path(sys.executable).with_name("vllm")
    if beside.exists() and not beside.samefile(vllm):  # the gateway looks there first
        sys.exit(
            f"burstgate: {beside} would run in place of {vllm}. Remove it, or give it as VLLM."
        )
    ours, theirs = split_arguments(arguments)
    given = {name: value for name, value in os.environ.items() if value}
    model = model or given.get("BURSTGATE_MODEL") or default_model()
    preset = preset_for(model)
    environment = {**os.environ, **preset, **given}
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--revision", default=given.get("BURSTGATE_REVISION"))
    parser.add_argument("--request-defaults", default=given.get(DEFAULTS))
    chosen = parser.parse_known_args(ours)[0]
    if chosen.request_defaults and DEFAULTS in preset:
        ours += ("--request-defaults", _over(preset[DEFAULTS], chosen.request_defaults))
    speculation = environment.pop("VLLM_SPECULATION", "")
    flags = [*FLAGS, *shlex.split(environment.pop("VLLM_ARGUMENTS", "")), *theirs]
    if not any(flag.startswith("--speculative") for flag in flags):
        speculation = speculation or speculation_for(_config(model, chosen.revision))
        speculation = _at_revision(speculation, chosen.revision)
        print(f"vLLM's speculation: {speculation}", file=sys.stderr)
        if speculation != "off":
            flags += ["--speculative-config", speculation]
    # vLLM also runs the tools that were installed beside it.
    environment["PATH"] = f"{Path(vllm).absolute().parent}{os.pathsep}{environment['PATH']}"
    burstgate = str(Path(sys.executable).with_name("burstgate"))
    command = [burstgate, "serve", model, "--engine", "vllm", *ours, "--", *flags]
    os.execve(burstgate, command, environment)


def _over(lower: str, upper: str) -> str:
    """Merge two JSON objects, with `upper` winning. Invalid JSON is left to be refused later."""
    try:
        return json.dumps(json.loads(lower) | json.loads(upper))
    except (ValueError, TypeError):
        return upper


def _at_revision(speculation: str, revision: str | None) -> str:
    """Pin a model's own draft layers to its revision. vLLM would load them from main."""
    with suppress(ValueError, TypeError, KeyError):  # "off", or invalid JSON that vLLM will refuse
        config = json.loads(speculation)
        has_own_layers = "mtp" in config["method"] or config["method"] == "dspark"
        if revision and has_own_layers and "model" not in config:
            return json.dumps({"revision": revision} | config)
    return speculation


def _config(model: str, revision: str | None) -> Any:
    try:
        return json.loads((locate(model, revision) / "config.json").read_bytes())
    except CheckpointError as error:
        sys.exit(f"burstgate: {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"burstgate: Cannot read the config.json of {model}: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
