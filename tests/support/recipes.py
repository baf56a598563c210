"""The number formats that llmcompressor and ModelOpt give each module of a model, and those that quantrun gives."""

import copy
import json

import torch
import transformers

from quantrun.plan.plan import make_plan, plan_model
from tests.support.jobs import make_job, run_here

LLMCOMPRESSOR_FILE = """\
main_stage:
  main_modifiers:
    GPTQModifier:
      targets: [Linear]
      ignore: [lm_head, 're:.*layers\\.0\\.mlp']
      scheme: W4A16
"""
_ARGUMENTS = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic")
_SCALES = {"e4m3": (4, 3), "e8m0": (8, 0)}


def recipe_job(model, output, *settings):
    return make_job(model, output, "quantization.algorithm=null", "output.engine=quantrun", *settings)


def planned(model, recipe, *settings):
    return plan_model(recipe_job(model, "unused", *settings), recipe=recipe)


def _skeleton(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return getattr(transformers, config.architectures[0])._from_config(config)


def _schemes(model):
    def fields(arguments):
        return arguments and {key: getattr(arguments, key) for key in _ARGUMENTS}

    schemes = ((name, getattr(module, "quantization_scheme", None)) for name, module in model.named_modules())
    return {name: (fields(each.weights), fields(each.input_activations)) for name, each in schemes if each}


def schemes_in_llmcompressor(folder, recipe):
    """Attention's entry, if there is one, is the KV cache's."""
    from llmcompressor.modeling.moe.linearize import linearize_moe
    from llmcompressor.recipe import Recipe

    model = _skeleton(folder)
    linearize_moe(model)
    for modifier in Recipe.create_instance(copy.deepcopy(recipe)).modifiers:
        if hasattr(modifier, "initialize_quantization") and modifier.has_config():
            modifier.initialize_quantization(model)
    return _schemes(model)


def run_recipe(folder, recipe, output, *settings):
    job = recipe_job(folder, output, *settings)
    model_plan = plan_model(job, recipe=recipe)
    return run_here(make_plan(job.changed(quantization=model_plan.settled), "run", model_plan).job)


def schemes_in_our_checkpoint(folder, recipe, output):
    """Run the recipe, and have compressed-tensors apply the checkpoint's config."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    run_recipe(folder, recipe, output)
    config, model = json.loads((output / "hf/config.json").read_text())["quantization_config"], _skeleton(folder)
    apply_quantization_config(model, QuantizationConfig(**{**config, "quantization_status": "initialized"}))
    return _schemes(model)


def formats_in_modelopt(folder, config):
    """(num_bits, a group's size or what else shares a scale, scale_bits), by the name of each quantizer that is on."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.quantization.nn import TensorQuantizer

    def described(quantizer):
        blocks = quantizer.block_sizes or {}
        shared_by = (blocks.get(-1) or "row") if blocks else "tensor" if quantizer.axis is None else "row"
        return 8 if quantizer.num_bits == "q8_0" else quantizer.num_bits, shared_by, blocks.get("scale_bits")

    with torch.no_grad():
        model = mtq.quantize(_skeleton(folder), {"quant_cfg": copy.deepcopy(config["quant_cfg"]), "algorithm": None})
    quantizers = ((name, each) for name, each in model.named_modules() if isinstance(each, TensorQuantizer))
    return {name: described(quantizer) for name, quantizer in quantizers if quantizer.is_enabled}


def formats_in_our_plan(folder, recipe, *settings):
    def described(number_format):
        shared_by = "tensor" if number_format.granularity == "tensor" else number_format.group_size or "row"
        bits = number_format.bits if number_format.kind == "int" else number_format.float_bits
        return bits, shared_by, _SCALES.get(number_format.scale_format)

    plan, found = planned(folder, recipe, *settings), {}
    (candidate,), architecture = plan.candidates, plan.model.architecture
    schemes = {
        name: each.scheme for group, each in candidate.recipes.items() for name in architecture.stored_names(group)
    }
    for name, scheme in schemes.items():
        if scheme.name == "w4a8":  # Its weights pass through FP8 after their 4 bits.
            found |= {f"{name}.weight_quantizer.0": described(scheme.weights)}
            found |= {f"{name}.weight_quantizer.1": ((4, 3), "tensor", None)}
        else:
            found[f"{name}.weight_quantizer"] = described(scheme.weights)
        if scheme.activations and scheme.name != "block_fp8":  # ModelOpt leaves those inputs to the server.
            found[f"{name}.input_quantizer"] = described(scheme.activations)
    for layer in architecture.cached_layers if candidate.kv_cache else ():
        for kind in "kv":
            found[f"model.layers.{layer}.self_attn.{kind}_bmm_quantizer"] = described(candidate.kv_cache)
    return found
